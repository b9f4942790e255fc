"""Which characters a model's tokenizer can represent, found without loading the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mmicl.io.config import preset_names, validate
from mmicl.io.errors import UserError, first_line
from mmicl.io.text import one_form
from mmicl.models.checkpoint import find_checkpoint, is_ours, read_info
from mmicl.models.config import ModelConfig
from mmicl.models.hub import SETTINGS, fetch_folder


@dataclass(frozen=True)
class Alphabet:
    model: str
    knows: Callable[[str], bool]

    def unknown(self, text: str) -> str:
        """The text's characters that it cannot represent, each once."""
        return "".join(sorted(c for c in set(one_form(text)) if not self.knows(c)))


def load_alphabet(model: str) -> Alphabet:
    """`model` is a preset, a run, a hub name or a folder."""
    from tokenizers import Tokenizer

    if (base := _language_base(model)) is None:  # A random language model reads bytes.
        return Alphabet(model, lambda character: True)
    file = fetch_folder(base, patterns=SETTINGS) / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing more exact.
        raise UserError(f"tokenizer: {file} cannot be read: {first_line(error)}") from None
    unknown = {tokenizer.token_to_id(name) for name in ("<unk>", "[UNK]", "<|unk|>")}

    @cache
    def knows(character: str) -> bool:
        return unknown.isdisjoint(tokenizer.encode(character, add_special_tokens=False).ids)

    return Alphabet(model, knows)


def _language_base(model: str) -> str | None:
    if is_ours(Path(model)):
        config = read_info(find_checkpoint(Path(model))).model
    elif model in preset_names("model") and not Path(model).exists():
        config = validate(ModelConfig, model, "tokenizer")
    else:
        return model
    return config.assemble.language if config.assemble else config.pretrained
