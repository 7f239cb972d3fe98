"""Sizes that are compiled into kernels. Host code can import them without importing a kernel."""

MAX_LOGIT_BIASES = 1024
"""Maximum number of logit-bias entries per request."""
MAX_TOP_LOGPROBS = 20
"""Maximum number of top log-probabilities reported per sampled token."""

PAGE_SIZE = 32
"""Tokens per KV cache page."""


VECTOR_WIDTH = 8
"""Consecutive activations per thread: one *vector*. Row strides are multiples of this."""


DELTA_CHUNK_SIZE = 32
"""The maximum number of tokens of one sequence in a chunk of Gated DeltaNet prefill."""


QUANT_GROUP_SIZE = 32
"""Weights per quant group: consecutive weights of a row that one lane dequantizes together."""
