"""An export behind another engine's chat endpoint, asked as its card asks it."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from PIL import Image

from mmicl.episodes.prompt import Prompt
from mmicl.episodes.replies import Decoding, Listener
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageLoader
from mmicl.models.chat.backbone import Chat
from mmicl.predictors.backbone import BackbonePredictor
from mmicl.predictors.base import Predictor
from mmicl.predictors.endpoint import EndpointConfig, EndpointPredictor
from mmicl.release import gguf, vllm
from mmicl.release.provenance import served_name

_PATIENT = {"concurrency": 2, "retries": 1, "timeout": 3600}
"""On a CPU, an engine can take minutes for a prompt with many images."""


def find_served(url: str, folder: Path, given: str | None = None) -> str:
    """The name under which a server has this export: its card's, or its file's or folder's."""
    asking = EndpointPredictor(url, EndpointConfig(name="any", retries=0, timeout=30))
    try:
        names = asking.served_models()
    except UserError as error:
        raise UserError(f"Nothing is compared, since the server does not answer. {error}") from None
    expected = served_name(folder), f"{served_name(folder)}.gguf", folder.resolve().name
    for name in names:
        if name == given or (not given and PurePosixPath(name).name in expected):
            return name
    raise UserError(
        f"{url} serves another model: {', '.join(names[:5]) or 'none'}, and not "
        f"{given or expected[0]}. Start it by the command in {folder / 'README.md'}. If it does "
        "serve this export, give its name with --name."
    )


class ServedExport(EndpointPredictor):
    """It takes its wording, its limits and its way of answering from the export in mmicl."""

    def __init__(self, url: str, name: str, folder: Path, own: Predictor) -> None:
        backbone = own.backbone if isinstance(own, BackbonePredictor) else None
        if not isinstance(backbone, Chat) or not own.format.turns:
            raise UserError(
                f"{folder} has no chat format, so no engine's chat endpoint can ask it as mmicl "
                "does, and there is nothing to verify."
            )
        super().__init__(url, EndpointConfig.model_validate({"name": name} | _PATIENT))
        self._own, self._processor = own, backbone.tokens.processor
        self._layout = gguf.layout_of(backbone) if gguf.is_gguf(folder) else None
        # `as_written` keeps mmicl's own server from adding the way's examples a second time.
        self.more_fields = {"as_written": True} | vllm.request_fields(backbone.tokens.template)
        self.format, self.way, self.least_new_tokens = own.format, own.way, own.least_new_tokens
        self.training_images, self.trained_weights = own.training_images, own.trained_weights

    def fits(self, prompt: Prompt) -> bool:
        return self._own.fits(prompt)

    def measure(self, hashes: Iterable[str], images: ImageLoader) -> None:
        self._own.measure(hashes, images)

    def reply(
        self,
        prompts: Sequence[Prompt],
        images: ImageLoader,
        decodings: Sequence[Decoding],
        listener: Listener | None = None,
    ) -> list[str]:
        return super().reply(prompts, lambda key: self._sent(images(key)), decodings, listener)

    def _sent(self, image: Image.Image) -> Image.Image:
        if self._layout:
            return self._layout.resized(image)
        return self._processor.squash(image) if self._processor.config.image_size else image
