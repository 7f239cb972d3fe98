"""The fields of OpenAI's API, llama-server and vLLM that change the result and are not implemented.

A parameter that matters only while another field enables its feature, such as `mirostat_tau` or
`length_penalty`, needs no entry. Neither does one that affects only speed, caching or accounting.
"""

from syclone.server.protocols.json_body import UnsupportedField

_OFF_BY_DEFAULT = UnsupportedField()
_ON_BY_DEFAULT = UnsupportedField((True,))
_NO_NEUTRAL_VALUE = UnsupportedField(())
_OFF_IF_MINUS_ONE = UnsupportedField((-1,))
_OFF_IF_ONE = UnsupportedField((1,))
_TRUNCATION = UnsupportedField((), "shorten the prompt")
_DEFAULT_SAMPLER_ORDERS = tuple(
    [*first_samplers, "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    for first_samplers in (["dry"], ["penalties", "dry", "top_n_sigma"])
)

_GENERATION = {
    # llama-server
    "adaptive_target": _OFF_IF_MINUS_ONE,
    "dry_multiplier": _OFF_BY_DEFAULT,
    "dynatemp_range": _OFF_BY_DEFAULT,
    "grammar_lazy": _OFF_BY_DEFAULT,
    "lora": _OFF_BY_DEFAULT,
    "min_keep": UnsupportedField((0, 1)),
    "mirostat": _OFF_BY_DEFAULT,
    "n_indent": _OFF_BY_DEFAULT,
    "n_probs": UnsupportedField(hint="use logprobs"),
    "post_sampling_probs": _OFF_BY_DEFAULT,
    "response_fields": _OFF_BY_DEFAULT,
    "return_tokens": _OFF_BY_DEFAULT,
    "samplers": UnsupportedField(_DEFAULT_SAMPLER_ORDERS, "the order of the samplers is fixed"),
    "t_max_predict_ms": UnsupportedField((0, -1), "use max_tokens"),
    "tfs_z": _OFF_IF_ONE,
    "top_n_sigma": UnsupportedField((0, -1)),
    "typical_p": _OFF_IF_ONE,
    "xtc_probability": _OFF_BY_DEFAULT,
    # vLLM
    "allowed_token_ids": UnsupportedField(hint="use logit_bias or a grammar"),
    "bad_words": UnsupportedField(hint="use logit_bias"),
    "cache_salt": UnsupportedField(hint="set cache_prompt to false"),
    "guided_whitespace_pattern": _OFF_BY_DEFAULT,
    "include_stop_str_in_output": _OFF_BY_DEFAULT,
    "logits_processors": _OFF_BY_DEFAULT,
    "logprob_token_ids": _OFF_BY_DEFAULT,
    "prompt_logprobs": _NO_NEUTRAL_VALUE,
    "repetition_detection": _OFF_BY_DEFAULT,
    "return_prompt_text": _OFF_BY_DEFAULT,
    "return_token_ids": _OFF_BY_DEFAULT,
    "return_tokens_as_token_ids": _OFF_BY_DEFAULT,
    "skip_special_tokens": _ON_BY_DEFAULT,
    "structural_tag": _OFF_BY_DEFAULT,
    "thinking_token_budget": _OFF_IF_MINUS_ONE,
    "truncate_prompt_tokens": _TRUNCATION,
    "use_beam_search": _OFF_BY_DEFAULT,
    "watermarking": _OFF_BY_DEFAULT,
}

CHAT_COMPLETION = _GENERATION | {
    # OpenAI
    "audio": _OFF_BY_DEFAULT,
    "function_call": UnsupportedField(hint="use tool_choice"),
    "functions": UnsupportedField(hint="use tools"),
    "modalities": UnsupportedField(([], ["text"])),
    "moderation": _NO_NEUTRAL_VALUE,
    "verbosity": UnsupportedField(("medium",), "request the length in a message"),
    "web_search_options": _NO_NEUTRAL_VALUE,
    # llama-server
    "generation_prompt": _OFF_BY_DEFAULT,
    "parse_tool_calls": _ON_BY_DEFAULT,
    "reasoning_control": _OFF_BY_DEFAULT,
    "reasoning_format": UnsupportedField(("auto", "deepseek")),
    "thinking_budget_tokens": _OFF_IF_MINUS_ONE,
    # vLLM
    "add_special_tokens": _OFF_BY_DEFAULT,
    "chat_template": _OFF_BY_DEFAULT,
    "documents": UnsupportedField(hint="put the text in a message"),
    "echo": _OFF_BY_DEFAULT,
    "include_reasoning": _ON_BY_DEFAULT,
}

TEXT_COMPLETION = _GENERATION | {
    "add_special_tokens": UnsupportedField((True,), "send token ids"),
    "prompt_embeds": _OFF_BY_DEFAULT,
    "suffix": UnsupportedField(hint="write the model's own infill tokens into the prompt"),
}

EMBEDDING = {
    "add_special_tokens": UnsupportedField((True,), "send token ids"),
    "embd_normalize": UnsupportedField((2,), "vectors are L2-normalized"),
    "embed_dtype": UnsupportedField(("float32",)),
    "endianness": UnsupportedField(("native", "little")),
    "normalize": _ON_BY_DEFAULT,
    "truncate_prompt_tokens": _TRUNCATION,
    "use_activation": _ON_BY_DEFAULT,
}

STRUCTURED_OUTPUTS = {
    "disable_additional_properties": UnsupportedField(hint="set additionalProperties to false"),
    "disable_any_whitespace": _OFF_BY_DEFAULT,
    "structural_tag": _OFF_BY_DEFAULT,
    "whitespace_pattern": _OFF_BY_DEFAULT,
}
"""The members of vLLM's `structured_outputs`."""
