"""LLaMA-Factory pins older libraries, so LLAMA_FACTORY_PYTHON names a Python that has it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tiny_models
import tokenizers
import transformers

import warpfit

PYTHON = os.environ.get("LLAMA_FACTORY_PYTHON")
JOB = """
import json, sys
import warpfit, warpfit.auto
from warpfit._core import ledger as _ledger
from llamafactory.train.tuner import run_exp
run_exp(json.loads(sys.argv[1]))
print(json.dumps(sorted({e.subject for e in _ledger.entries() if e.replaced and e.calls})))
"""


def write_model_and_data(folder):
    tiny_models.model("qwen3-4b").save_pretrained(folder)
    words = ["<pad>", "<s>", "</s>", *map(str, range(tiny_models.VOCABULARY - 3))]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>")
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    rows = [
        {"instruction": f"{n} " * (n % 5 + 1), "input": "", "output": str(2 * n)} for n in range(32)
    ]
    (folder / "doubles.json").write_text(json.dumps(rows))
    (folder / "dataset_info.json").write_text(
        json.dumps({"doubles": {"file_name": "doubles.json"}})
    )


@pytest.mark.slow
@pytest.mark.skipif(PYTHON is None, reason="LLAMA_FACTORY_PYTHON is not set")
@pytest.mark.parametrize("method", ["full", "lora"])
def test_an_sft_job(method, tmp_path):
    write_model_and_data(tmp_path)

    def run(disable):
        output = tmp_path / f"output-{disable}"
        arguments = {
            "model_name_or_path": str(tmp_path),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": method,
            "dataset_dir": str(tmp_path),
            "dataset": "doubles",
            "template": "default",
            "output_dir": str(output),
            "max_steps": 4,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.01,
            "adam_epsilon": 1e-3,
            "logging_steps": 1,
            "report_to": "none",
        }
        environment = {
            "WARPFIT_DISABLE": disable,
            "PYTHONPATH": str(Path(warpfit.__file__).parents[1]),
            "HF_HUB_OFFLINE": "1",
            "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
        }
        command = [PYTHON, "-c", JOB, json.dumps(arguments)]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-5000:]
        logs = json.loads((output / "trainer_state.json").read_text())["log_history"][:4]
        curves = [log[name] for log in logs for name in ("loss", "grad_norm")]
        return curves, json.loads(done.stdout.splitlines()[-1])

    (ours, replaced), (stock, untouched) = run("0"), run("1")
    assert ours == pytest.approx(stock, rel=1e-3)
    assert {"language-model loss", "AdamW", "gradient clipping"} <= set(replaced)
    assert not untouched
