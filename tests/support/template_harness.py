"""A `ChatTemplate` over a small vocabulary, with its prompts as ids or as text."""

from support.model_files import write_vocabulary
from syclone.chat.template import ChatTemplate
from syclone.formats.gguf.file import GGUFFile
from syclone.tokenizer.tokenizer import Tokenizer


class TemplateHarness:
    def __init__(self, directory, template, model="gpt2", **keys):
        with GGUFFile(write_vocabulary(directory / "v.gguf", model, template, **keys)) as file:
            self.tokenizer = Tokenizer.from_gguf(file)
            self._template = ChatTemplate(file, self.tokenizer)

    def encode_ids(self, messages, tools=None, **options):
        return self._template.encode_messages(messages, tools, **options)

    def render_text(self, messages, tools=None, **options):
        ids = self.encode_ids(messages, tools, **options)
        return b"".join(self.tokenizer.get_piece(id, special=True) for id in ids).decode()

    def list_controls(self, messages, tools=None, **options):
        names = {id: name for name, id in self.tokenizer.control_tokens.items()}
        return [names[id] for id in self.encode_ids(messages, tools, **options) if id in names]
