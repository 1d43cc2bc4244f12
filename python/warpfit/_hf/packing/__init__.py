"""Finds the samples in a batch, and whether a model can keep them apart in one row.

A row is also cut wherever stock's attention would cut it, and a call with a 4-D mask is stock's. No
sample predicts the next one's first token, unless `shift_labels` says so. The default cache holds
every token's keys and values, and the recurrent state of a row's last sample.

If a dry run finds that something else mixes tokens, or cannot tell, the model runs once for each
sample, and its cache cannot be used. A sharded model, or one with images, cannot do that. It raises
an error in the first case, and in the second keeps samples apart only in attention and the loss.

Three kinds of call cannot be cut, and are stock's unless the process has made a `pack.Collator`. If
it has, a model that is compiled as a whole runs outside its graph, and a packed row is an error
with `past_key_values` or inside a capture of the caller's.

A padded batch in training is sorted, with its real tokens first. If the padding's gradient is
exactly zero, the backward pass skips it, and finding that out waits for the GPU once. The batch is
left as it is if the call returns a cache, hidden states or attentions, or has an image; if a part
has hooks, is compiled or runs code of the user's; during a capture; with attention other than SDPA,
or with dropout in it; and if states would run through the padding. A prefill skips its left padding
on the same terms.
"""
