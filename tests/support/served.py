"""Our own server in this process, and a model whose batches can be seen and held up."""

import threading
from contextlib import contextmanager

import uvicorn

from mmicl.classifier.config import ClassifierConfig
from mmicl.episodes.formats import TURNS
from mmicl.episodes.replies import CutReply, Reply, TokenChoice, Usage
from mmicl.io.errors import UserError
from mmicl.predictors.base import ReplyingPredictor
from mmicl.serve import server
from mmicl.serve.guard import Access
from mmicl.serve.service import Service


@contextmanager
def served(model, *, classifier=None, reject=False, key="", queue=32):
    """Gives the address. The model is called `vlm`."""
    service = Service("vlm", model, ClassifierConfig(), classifier, reject)
    app = server.application(service, Access("127.0.0.1", key, queue))
    running = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
    with server.reserve("127.0.0.1", 0) as socket:
        socket.listen()
        (thread := threading.Thread(target=running.run, args=[[socket]], daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{socket.getsockname()[1]}"
        finally:
            running.should_exit = running.force_exit = True
            thread.join()


class Parrot(ReplyingPredictor):
    """It repeats a prompt's last text, a word at a time, unless it is to give an `answer`.

    It stops at the word `wait` until it is `released` or cancelled, and fails at the word `fail`.
    """

    format, follows_schemas = TURNS, True

    def __init__(self, answer=None, likeliest=()):
        self.answer, self.likeliest, self.batches = answer, list(likeliest), []
        self.waiting, self.released, self.cancelled = (threading.Event() for _ in range(3))

    def check(self, decoding):
        pass

    def score_prompts(self, prompts, candidates, images):
        return [[-len(text) for text in row] for row in candidates]

    def reply(self, prompts, images, decodings, listener=None):
        self.batches.append(list(zip(prompts, decodings, strict=True)))
        self.pixels = [images(digest).tobytes() for prompt in prompts for digest in prompt.images]
        hear = listener or (lambda row, text: True)
        return [self._repeat(row, *asked, hear) for row, asked in enumerate(self.batches[-1])]

    def _repeat(self, row, prompt, decoding, hear):
        words = (self.answer or str(prompt.segments[-1])).split()
        said = words[: decoding.max_new_tokens]
        for number, word in enumerate(said):
            if word == "fail":
                raise UserError("It was told to fail.")
            while word == "wait" and not self.released.wait(0.01):
                self.waiting.set()
                if not hear(row, ""):
                    self.cancelled.set()
                    return CutReply()
            hear(row, f" {word}" if number else word)
        logprobs = [TokenChoice(word, -1.0, self.likeliest) for word in said]
        kind = Reply if said == words else CutReply
        return kind(" ".join(said), Usage(len(prompt.words), len(said)), logprobs)
