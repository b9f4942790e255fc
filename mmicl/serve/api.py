"""Our own routes for programs: the classifier, and the server's health."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, File, HTTPException, Query, Request, UploadFile, params
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from mmicl.classifier.batch import Answer
from mmicl.io.errors import UserError
from mmicl.io.images.bank import ImageBank
from mmicl.serve.guard import Access
from mmicl.serve.service import Service, read_upload
from mmicl.serve.worker import blaming_the_model


class Health(BaseModel):
    status: Literal["ok"]
    examples: int = Field(description="Of --examples. 0 if there are none.")
    labels: int
    needs_key: bool


class Labelled(BaseModel):
    image: str = Field(description="The upload's name.")
    label: str = Field(description='One of the examples\' labels. Empty is "none of these".')
    confidence: float = Field(description="The calibrated probability of the likeliest label.")
    familiarity: float = Field(description="From 0 to 1. Higher is more like the examples.")


class Failure(BaseModel):
    detail: str = Field(description="The cause.")


_REFUSALS = {
    400: "The form is damaged.",
    401: "The key is missing or wrong.",
    403: "The request comes from another site.",
    409: "The server has no examples.",
    413: "The upload is too large.",
    422: "The image is missing, damaged or not an image.",
    502: "The model failed.",
    503: "The queue is full.",
}


def routes(service: Service, access: Access, keyed: Sequence[params.Depends]) -> APIRouter:
    router, classifier = APIRouter(), service.classifier

    @router.get("/health")
    async def health() -> Health:
        """It answers also while the model is busy."""
        examples = classifier and classifier.examples
        return Health(
            status="ok",
            examples=len(examples.hashes) if examples else 0,
            labels=len(examples.labels) if examples else 0,
            needs_key=bool(access.key),
        )

    refusals: dict[int | str, Any] = {
        status: {"model": Failure, "description": text} for status, text in _REFUSALS.items()
    }

    @router.post("/v1/classify", responses=refusals, dependencies=keyed)
    async def classify(
        request: Request,
        image: Annotated[UploadFile, File()],
        reject: Annotated[bool, Query(description='Allow "none of these".')] = service.reject,
    ) -> Labelled:
        """Label one image."""
        if (count := len((await request.form()).getlist("image"))) > 1:
            raise UserError(f"image: {count} were sent. Send one in each request.")
        if not classifier:
            raise HTTPException(409, "There are no examples. Start mmicl serve with --examples.")
        upload = await run_in_threadpool(read_upload, image, "image", bank := ImageBank())
        with blaming_the_model():
            (prediction,) = await service.worker.run(classifier.predict_hashes, [upload.hash], bank)
        return Labelled(image=upload.name, **Answer.of(prediction).columns(reject))

    return router
