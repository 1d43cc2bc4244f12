"""Runs `generate()` with one graph replay for each token.

A step starts as soon as its token is chosen, so the loop's Python runs beside the GPU. If the loop
then stops, that step is taken back. None starts early that could look past a table, nor with
dynamic or long RoPE, whose tables are made on the host. A callback of the user's delays the step
until it has run, and the model is then checked for changes before each token. After one that is not
in place, the rest of the call runs as stock. So it does if the buffers find no memory to grow.

The step has ring buffers of its own, which borrow the tokens of a `DynamicCache` or `StaticCache`
and grow by about 1 GiB at a time. Sliding and static layers are held twice meanwhile. The graph
stays with the model, and serves later calls of the same batch size until the cache is twice as
long.

- Up to 8 rows have warpfit's products, and on Hopper up to 128. Larger batches use cuBLAS inside
  the graph.
- Under autocast, float32 weights are cast for each token as in stock, which reads four times the
  bytes of 16-bit ones.
- Under FSDP2 a call gathers the weights once, at the addresses that the graph has, and frees them
  when it ends. A callback sees those copies, and what it changes in them does not reach the shards.
  The call runs as stock if the weights and the KV cache would take over 80% of any rank's free
  memory.
"""
