"""The data and the settings of a short job."""

import tiny_models
import torch
import transformers

STEPS = 3


def samples():
    rows = [tiny_models.tokens(1, 7 + index % 6, seed=index)[0].tolist() for index in range(12)]
    return [{"input_ids": row, "labels": [-100] * 2 + row[2:]} for row in rows]


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny_models.VOCABULARY)}, "w0")
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def settings(folder, **overrides):
    return {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        # A large epsilon keeps Adam from blowing rounding noise up to a whole step.
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": not torch.cuda.is_available(),
    } | overrides
