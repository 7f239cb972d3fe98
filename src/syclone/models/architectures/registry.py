"""The supported architectures, by GGUF name and by Hugging Face model type."""

from syclone.errors import ModelError
from syclone.formats.gguf.file import GGUFFile
from syclone.formats.hf.config import HFConfig
from syclone.models.architectures import gemma, gemma4, gpt_oss, llama, phi3, qwen, qwen35
from syclone.models.architectures.base import Architecture, HFConverter
from syclone.models.decoder import DecoderModel
from syclone.models.gguf_reader import GGUFModelReader

ARCHITECTURES: dict[str, Architecture] = {
    architecture.name: architecture
    for family in (llama, phi3, qwen, qwen35, gemma, gemma4, gpt_oss)
    for architecture in family.ARCHITECTURES
}
"""By `general.architecture`. Add a new family to the tuple above."""


def get_architecture(file: GGUFFile) -> Architecture:
    """Return the architecture that `file` names, or raise `ModelError`."""
    name = file.get_value("general.architecture", str)
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(f"{file.path}: the architecture '{name}' is not supported (only {known})")
    return ARCHITECTURES[name]


def get_converter(config: HFConfig) -> tuple[str, HFConverter]:
    """Return the GGUF architecture name and the converter for the `model_type` in `config`."""
    converters = {
        model_type: (architecture.name, converter)
        for architecture in ARCHITECTURES.values()
        for model_type, converter in architecture.converters.items()
    }
    model_type = config.get_value("model_type", str)
    if model_type not in converters:
        known = ", ".join(name for name in converters if not name.endswith("_text"))
        raise ModelError(f"{config.make_error('model_type')}; these can be converted: {known}")
    return converters[model_type]


def build_model(file: GGUFFile) -> DecoderModel:
    """Build the model in `file`, validating every key and tensor. No matrix data is read."""
    architecture = get_architecture(file)
    reader = GGUFModelReader(file, architecture.name)
    reader.require_value("attention.causal", True)
    model = architecture.build_model(reader)
    reader.reject_unread()
    return model
