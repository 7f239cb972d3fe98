"""OpenAI's encoders, without a server."""

import json
from unittest import mock

from syclone.server.events import GenerationResult, Usage
from syclone.server.protocols.openai.encoders import ChatCompletionEncoder


def test_created_is_the_arrival_time_of_the_request():
    with mock.patch("time.time", return_value=1000.5):
        encoder = ChatCompletionEncoder(include_logprobs=False, include_usage=False)
    body = encoder.encode_event(GenerationResult("model", [], Usage(1)))
    assert json.loads(body)["created"] == 1000
