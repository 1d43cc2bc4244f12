"""Holds the names that warpfit patches or reads in Transformers and the libraries around it.

When a release renames a hook, this is the file to change. Other files spell out only documented
names, such as `input_ids`, and the methods of the objects that they stand in for. A place is given
as "module:attribute", for `pkgutil.resolve_name`, so nothing here imports a library.
"""

import pkgutil
import sys
from typing import Any

from warpfit._core.supported import Support

TRANSFORMERS = Support("transformers", since="5.17", newest_tested="5.27.1", older_series=("4.57",))
# Code from any other package counts as the user's.
LIBRARIES = frozenset(("torch", "transformers", "kernels", "peft", "bitsandbytes", "warpfit"))
THEIR_HELPERS = frozenset(("huggingface_hub", "numpy", "packaging", "typing_extensions"))

# Models.
ATTENTION_IMPLEMENTATION = "_attn_implementation"  # of a config
CHECKPOINTING = "gradient_checkpointing"
QUANTIZER = "hf_quantizer"
QUANTIZER_4BIT = "Bnb4BitHfQuantizer"
QUANTIZATION_STATE = "quant_state"
ZERO3_PARAMETER = "ds_id"  # DeepSpeed marks a sharded parameter with it.
# The parameters through which a `forward` gets the targets of its loss.
TARGETS = frozenset(("labels", "start_positions"))
# The caller's own description of packed samples: first their offsets, and last their numbers.
PACKING_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
OFFSETS, SAMPLE_NUMBERS = PACKING_KEYWORDS[0], PACKING_KEYWORDS[-1]

# Hooks and wrappers.
INPUT_GRADIENTS_HOOK = "make_inputs_require_grad"
COLLECTOR_MODULE = "transformers.utils.output_capturing"
COLLECTOR_REQUESTS, COLLECTOR_KIND = "_active_collector", "key"  # a global, and a closure's cell
HAS_COLLECTORS = "_output_capturing_hooks_installed"
ACCELERATE_FORWARD = "model_forward"
# These add autocast, or an argument that generate() does not give. Each has what it wraps in the
# cell of this name.
FORWARD_WRAPPERS: dict[tuple[str | None, str], str] = {
    ("accelerate.utils.operations", "forward"): ACCELERATE_FORWARD,
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
    ("trl.trainer.utils", "_fused_forward"): "original_forward",
}

# Attention and its masks.
ATTENTION_FUNCTIONS = "transformers:AttentionInterface"
ATTENTION_IN_USE = "transformers.modeling_utils:ALL_ATTENTION_FUNCTIONS"
ATTENTION_TABLE = f"{ATTENTION_FUNCTIONS}._global_mapping"
# A model's file has an eager function of its own, which reads these of its module.
EAGER, SINKS, HEADS_PER_KEY = "eager_attention_forward", "sinks", "num_key_value_groups"
ATTENTION_PARAMETERS, DROPOUT = ("module", "query", "key", "value", "attention_mask"), "dropout"
MASKING = "transformers.masking_utils"
MASK_BUILDERS = f"{MASKING}:AttentionMaskInterface._global_mapping"
FIND_PACKED = "find_packed_sequence_indices"
CAUSAL_MASK, WINDOW_MASK = "causal_mask_function", "sliding_window_causal_mask_function"
PACKED_MASK, AND_MASKS = "packed_sequence_mask_function", "and_masks"
# A mask builder's keywords. Transformers 4 describes the queries by their places.
BATCH, DEVICE, QUERY_PLACES = "batch_size", "device", "cache_position"
QUERIES, KEYS, MASK_OFFSETS = "q_length", "kv_length", ("q_offset", "kv_offset")
PATTERN, PADDING, WINDOW = "mask_function", "attention_mask", "local_size"
MAY_SKIP_CAUSAL, MASK_DTYPE = "allow_is_causal_skip", "dtype"
MAY_SKIP_BIDIRECTIONAL = "allow_is_bidirectional_skip"
MAY_SKIP = (MAY_SKIP_CAUSAL, MAY_SKIP_BIDIRECTIONAL)
# Those that a band mask accounts for.
MASK_KEYWORDS = {
    *(BATCH, DEVICE, QUERY_PLACES, QUERIES, KEYS, *MASK_OFFSETS, PATTERN, PADDING, WINDOW),
    *(*MAY_SKIP, "use_vmap", "allow_torch_fix"),
}

# What a trace meets. A layer's place in the cache is only passed on, so all layers share a trace.
CACHE_CLASS, LAYER_INDEX = "transformers.cache_utils.Cache", "layer_idx"
ATTENTION_CLASS = "transformers.modeling_utils.AttentionInterface"
SDPA, SCALE = "transformers.integrations.sdpa_attention:sdpa_attention_forward", "scaling"
FLASH = "transformers.integrations.flash_attention:flash_attention_forward"
FLASH_WINDOW = "sliding_window"  # Its mask has only the padding.
QUERIES_MODULE = "transformers.utils.import_utils"  # It says which packages are installed.
KERNEL_CHOICE = "_ACTIVE_KERNEL_FUNCS"  # a context variable

# Stacked experts. The `forward` that a decorator gives them has in these cells the table of
# implementations, and the class's own loop.
EXPERTS_MODULE = "transformers.integrations.moe"
EXPERTS_CELLS = "experts_interface", "original_forward"
EXPERTS_IMPLEMENTATION = "_experts_implementation"  # of a config
EXPERTS_WEIGHTS, EXPERTS_BIAS, APPLY_GATE = ("gate_up_proj", "down_proj"), "{}_bias", "_apply_gate"
# Settings, each with the value that the kernels need, and the reason to give for the other.
EXPERTS_SETTINGS = {
    "has_gate": (True, "they have no gate"),
    "has_post_expert_norm": (False, "each has a norm behind it"),
}
EXPERT = "expert"  # It is in the name of a list of experts that are modules of their own.
PARAMETER_WRAPPER = "peft.tuners.lora.layer.ParamWrapper"

# bitsandbytes: a module, one of its attributes, and one of its weight's `quant_state`.
LINEAR_4BIT_CLASS = "bitsandbytes.nn.modules.Linear4bit"
COMPUTE_DTYPE_IS_SET, REPACKED_FOR_CPU = "compute_type_is_set", "packing_format_for_cpu"

# The loss.
LOSSES = "transformers.loss.loss_utils"
LOSS_TABLE, CAUSAL_LOSS_KEY, CAUSAL_LOSS = "LOSS_MAPPING", "ForCausalLM", "ForCausalLMLoss"
LOSS_FUNCTION = "loss_function"  # of a model

# The functions of a gated delta-net layer are known by their first parameters.
CONVOLUTION = ("hidden_states", "weight", "bias", "activation")
CONVOLUTION_STEP = ("hidden_states", "conv_state", "weight", "bias", "activation")
ACTIVATED = {None: False, "silu": True, "swish": True}  # whether each is SiLU, or none
DELTA_RULE = ("query", "key", "value", "g", "beta")
INITIAL_STATE, KEEPS_STATE = "initial_state", "output_final_state"
NORMALISES = "use_qk_l2norm_in_kernel"
DELTA_RULE_OPTIONS = ("chunk_size", INITIAL_STATE, KEEPS_STATE, NORMALISES)
# By these, the packages that stock may call are told about packed samples.
FOREIGN_BOUNDARIES = ("cu_seqlens", OFFSETS, SAMPLE_NUMBERS)

# generate(): the class that has the loops, and its methods.
GENERATION = "GenerationMixin"
SAMPLING_LOOP, PREPARE_CACHE = "_sample", "_prepare_cache_for_generation"
OTHER_LOOPS = {"_beam_search": "beam search", "_assisted_decoding": "assisted decoding"}
PREPARE_INPUTS = "prepare_inputs_for_generation"
UPDATE_ARGUMENTS = "_update_model_kwargs_for_generation"
MAY_COMPILE, PREFILL = "_valid_auto_compile_criteria", "_prefill"
# The logits processors that one kernel can stand for, in its order, and their settings.
PROCESSORS_MODULE = "transformers.generation.logits_process"
PROCESSORS = {
    "RepetitionPenaltyLogitsProcessor": ("penalty", "prompt_ignore_length"),
    "MinLengthLogitsProcessor": ("eos_token_id", "min_length"),
    "MinNewTokensLengthLogitsProcessor": (
        *("eos_token_id", "prompt_length_to_skip", "min_new_tokens"),
    ),
    "TemperatureLogitsWarper": ("temperature",),
    "TopKLogitsWarper": ("top_k",),
    "TopPLogitsWarper": ("top_p",),
    "MinPLogitsWarper": ("min_p",),
}
LEAST_LENGTH = ("min_length", "prompt_length_to_skip", "min_new_tokens")  # It is their sum.
# The loop calls these for each token, and they neither run the model nor look into its cache.
HARMLESS_METHODS = frozenset(("_has_unfinished_sequences",))
# Multimodal models set this at each prompt. A step is given its positions, and only echoes it.
ECHOED = "rope_deltas"
IMAGES = "pixel_values"  # The names of images and videos start with it.
# The places and sizes of the prompt's images, which are handed on after the images have left.
IMAGE_LAYOUT = (
    "mm_token_type_ids",
    *("image_grid_thw", "image_position_ids", "video_grid_thw", "video_position_ids"),
)

# The classes of a cache's layers. One with keys and values has the attributes, if any, that hold
# its fixed size and its window.
KEY_VALUE_LAYERS = {
    "DynamicLayer": (None, None),
    "DynamicSlidingWindowLayer": (None, "sliding_window"),
    "StaticLayer": ("max_cache_len", None),
    "StaticSlidingWindowLayer": ("max_cache_len", "max_cache_len"),
}
GROWING_LAYER = "DynamicLayer"
CACHES = "transformers.cache_utils"
RECURRENT_LAYER, EMPTY_LAYER = "LinearAttentionLayer", "DummyLayer"


def model_base_class() -> Any:
    """Returns the base class of all models, or None until Transformers has defined it."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_whole_model(module: object) -> bool:
    """Tells whether the module is a model that a library loads from a checkpoint."""
    return hasattr(type(module), "from_pretrained")


def is_flash(implementation: str) -> bool:
    """Tells whether Transformers' wrapper of a flash attention goes by this name."""
    table = pkgutil.resolve_name(ATTENTION_FUNCTIONS)()
    return table.get(implementation) is pkgutil.resolve_name(FLASH)


def is_experts(module: object) -> bool:
    """Tells whether the module has the interface of a mixture's experts."""
    return hasattr(type(module), APPLY_GATE) and "is_transposed" in vars(module)


def is_parallel(experts: object) -> bool:
    """Tells whether Transformers has given each GPU some of the experts, or a part of each."""
    own_forward = getattr(vars(experts).get("forward"), "__name__", "")
    return bool(vars(experts).get("_is_expert_parallel")) or own_forward == "tp_forward"


def branches_on_positions(module: object) -> bool:
    """Tells whether the module makes rotary tables, and chooses their frequencies on the host."""
    kinds = vars(module).get("rope_type", "")
    each = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any("dynamic" in kind or kind == "longrope" for kind in map(str, each))


def is_cache(name: str, value: object) -> bool:
    """Tells whether an argument is a model's cache, which goes by many names."""
    is_named = any(word in name for word in ("past", "cache_params", "mems")) or name == "state"
    return value is not None and (is_named or hasattr(type(value), "get_seq_length"))
