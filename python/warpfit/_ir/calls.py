"""Types the steps that a trace cannot see into. A program makes them on the live objects."""

from typing import NoReturn


class LiveCall:
    """Is the target of a step that calls a method of its first operand.

    A pure one has no effects but to draw for dropout, so a CUDA Graph may stand for it.
    """

    def __init__(self, name: str, method: str = "__call__", *, is_pure: bool = False) -> None:
        self.__name__, self.method, self.is_pure = name, method, is_pure

    def __call__(self) -> NoReturn:
        raise TypeError(f"{self.__name__} is only made by a program")  # FX needs a callable.


# The comments give the operands after the first. An adapter also notes in the node's `meta`:
# - for attention, its "scale", and whether it "has_options" such as a bias. One that
#   "is_eager" stands for a model's own function, and has its "sinks" among its keywords;
# - for experts, the "checked_count" of them, if stock raises for a choice of none;
# - for a convolution, whether it is "activated" by SiLU, or None for another activation;
# - for the delta rule, its "initial" state's keyword, and if it "keeps_state" and "normalises".
ATTENTION = LiveCall("attention", is_pure=True)  # module, query, keys, values, mask
ATTENTION_WITH_DROPOUT = LiveCall("attention_with_dropout", is_pure=True)
RAGGED_ATTENTION = LiveCall("ragged_attention")  # It reads its pieces' lengths back.
KV_UPDATE = LiveCall("kv_update", "update")  # new keys, new values, layer
KV_BUFFERS = LiveCall("kv_buffers", "buffers")  # layer
CONVOLUTION = LiveCall("convolution", "mix", is_pure=True)  # x, weight, bias, activation
CONVOLUTION_STEP = LiveCall("convolution_step", "advance")  # x, state, weight, bias, activation
DELTA_RULE = LiveCall("delta_rule", "mix", is_pure=True)  # query, key, value, g, beta
READ_STATE = LiveCall("read_state")  # cache, layer, kind, index
UPDATE_CONV_STATE = LiveCall("update_conv_state", "update_conv_state")  # inputs, layer, index
UPDATE_STATE = LiveCall("update_state", "update_recurrent_state")  # state, layer
COUNT_TOKEN = LiveCall("count_token", "increase_count")  # layer, index
QUANTIZED_PRODUCT = LiveCall("quantized_product")  # x, bias. A pass makes it a Linear node.
EXPERTS = LiveCall("experts")  # It is given the function that runs it. A pass makes that a step.
STORE = LiveCall("store", "__setitem__")  # key, value
OPAQUE = LiveCall("opaque")  # anything
