"""gpt-oss: experts with biases, attention sinks, and a sliding window in every other layer."""

from syclone.models.architectures.base import Architecture
from syclone.models.architectures.gpt_oss.convert import GPT_OSS
from syclone.models.architectures.gpt_oss.model import build_model

ARCHITECTURES = (Architecture("gpt-oss", build_model, {"gpt_oss": GPT_OSS}),)
