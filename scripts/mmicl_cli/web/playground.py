"""The page of `mmicl serve`. Users' text appears only in text boxes and labels, never as markup."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmicl.episodes.records import split_mentions
from mmicl.errors import UserError, note
from mmicl.io.bank import ImageBank
from mmicl.predictors.base import Predictor, probabilities

EXAMPLES = 6
MAX_UPLOAD_BYTES = 20 << 20
MAX_CHARACTERS = 10_000
MAX_CANDIDATES = 50
Shown = tuple[str, dict[str, float], str]
"""The answer, each candidate's probability, and the exact prompt."""


def classify(model: Predictor, query: str | None, *cells: str | None) -> Shown:
    """`cells` are the examples' files, and then their labels."""
    pairs = [
        (f, (t or "").strip()) for f, t in zip(cells[:EXAMPLES], cells[EXAMPLES:], strict=True)
    ]
    examples = [(Path(file), text) for file, text in pairs if file]
    if not query or len({text for _, text in examples}) < 2 or not all(t for _, t in examples):
        raise UserError("Give a query, and examples of at least two labels, each with its label.")
    ((shares, prompt),) = model.label_probabilities([Path(query)], examples)
    return max(shares, key=shares.__getitem__), shares, prompt


def rotate_labels(*labels: str | None) -> list[str]:
    """Every label becomes another of them, so an answer that follows them must change."""
    texts = [(label or "").strip() for label in labels]
    names = list(dict.fromkeys(filter(None, texts)))
    following = dict(zip(names, names[1:] + names[:1], strict=True))
    return [following.get(text, "") for text in texts]


def answer(model: Predictor, files: list[str] | None, text: str, listed: str) -> Shown:
    pictures, parts = [Path(file) for file in files or []], list[str | Path]()
    pieces = [piece for piece in split_mentions(text or "") if piece != ""]
    if all(isinstance(piece, str) for piece in pieces):
        parts += pictures
    for piece in pieces:
        if isinstance(piece, int) and piece >= len(pictures):
            raise UserError(f"There is no {{image_{piece}}}: {len(pictures)} were given.")
        parts.append(pictures[piece] if isinstance(piece, int) else piece)
    candidates = list(dict.fromkeys(filter(None, map(str.strip, (listed or "").splitlines()))))
    if not parts or len(candidates) > MAX_CANDIDATES:
        raise UserError(f"Write a prompt, with at most {MAX_CANDIDATES} candidates.")
    prompts = model.interleave([parts], bank := ImageBank())
    scores = model.score_prompts(prompts, [candidates], bank)[0] if candidates else []
    shares = dict(zip(candidates, probabilities(scores), strict=True))
    return model.generate_prompts(prompts, bank)[0], shares, model.prompt_text(prompts[0])


def _guarded(act: Callable[..., Shown], model: Predictor, uploads: str) -> Callable[..., Shown]:
    def run(*values: Any) -> Shown:
        try:
            if any(isinstance(value, str) and len(value) > MAX_CHARACTERS for value in values):
                raise UserError(f"A text may have at most {MAX_CHARACTERS:,} characters.")
            return act(model, *values)
        except UserError as error:
            return f"Error: {str(error).replace(uploads, '')}", {}, ""

    return run


def _page(model: Predictor, uploads: str) -> Any:
    import gradio as gr

    def picture(label: str, name: str) -> Any:
        style = {"height": 170, "min_width": 120, "buttons": [], "placeholder": "Drop a picture"}
        return gr.Image(
            type="filepath", image_mode=None, sources=["upload"], label=label, elem_id=name, **style
        )

    def outputs(name: str) -> list[Any]:
        return [
            gr.Textbox(label="Answer", elem_id=f"{name}-answer", interactive=False),
            gr.Label(label="Probabilities", elem_id=f"{name}-shares", show_heading=False),
            gr.Textbox(
                label="The exact prompt", elem_id=f"{name}-prompt", lines=4, interactive=False
            ),
        ]

    # One request at a time, as a model and its tokenizer are not shared between threads.
    serial = {"concurrency_id": "model", "concurrency_limit": 1}
    with gr.Blocks(title="mmicl playground", analytics_enabled=False) as page:
        gr.Markdown("# mmicl playground")
        with gr.Tab("Labelled examples"):
            files, labels = [], []
            with gr.Row():
                for n in range(EXAMPLES):
                    with gr.Column(min_width=120):
                        files.append(picture(f"Example {n}", f"example-{n}"))
                        labels.append(
                            gr.Textbox(
                                placeholder="Its label", container=False, elem_id=f"label-{n}"
                            )
                        )
            with gr.Row():
                with gr.Column():
                    query = picture("Query", "query")
                    run, shuffle = (
                        gr.Button("Classify", variant="primary"),
                        gr.Button("Shuffle the labels"),
                    )
                    if model.made_up_labels:
                        gr.Markdown(
                            "This model was tuned on made-up labels, so each of yours appears in "
                            "the prompt as a word of its own."
                        )
                with gr.Column():
                    shown = outputs("examples")
            asking = _guarded(classify, model, uploads), [query, *files, *labels], shown
            run.click(*asking, **serial)
            shuffle.click(rotate_labels, labels, labels).then(*asking, **serial)
        with gr.Tab("Free prompt"), gr.Row():
            with gr.Column():
                given = [
                    gr.File(
                        label="Pictures", file_count="multiple", elem_id="pictures", height=150
                    ),
                    gr.Textbox(
                        label="Prompt",
                        info="{image_0} stands for the first picture.",
                        lines=3,
                        elem_id="text",
                    ),
                    gr.Textbox(
                        label="Candidates, one on each line (optional)",
                        lines=2,
                        elem_id="candidates",
                    ),
                ]
                send = gr.Button("Answer", variant="primary")
            with gr.Column():
                send.click(_guarded(answer, model, uploads), given, outputs("free"), **serial)
    return page


def serve(model: Predictor, port: int) -> None:
    """Uploads lie in a folder of their own, which is all that is served, and is deleted at exit."""
    with tempfile.TemporaryDirectory(prefix="mmicl-uploads-") as uploads:
        os.environ.update(GRADIO_TEMP_DIR=uploads, GRADIO_ANALYTICS_ENABLED="False")
        os.environ.pop("GRADIO_ALLOWED_PATHS", None)
        import gradio as gr

        page = _page(model, uploads)
        try:
            page.launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                max_file_size=MAX_UPLOAD_BYTES,
                theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
                footer_links=[],
                ssr_mode=False,
                quiet=True,
                prevent_thread_lock=True,
            )
        except OSError:
            raise UserError(f"Port {port} is taken. Choose another with --port.") from None
        note(f"The playground is at http://127.0.0.1:{port}. Ctrl-C ends it.")
        page.block_thread()
