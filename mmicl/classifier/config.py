"""The classifier's settings."""

from pydantic import Field

from mmicl.io.config import Section

USUAL_ENCODER = "facebook/dinov2-small"
ENCODER_VARIABLE = "MMICL_ENCODER"
OWN_ENCODER = "model"


class ClassifierConfig(Section):
    encoder: str | None = None
    """Where the frozen features come from: a DINOv2 on the hub or in a folder, or `model` for the
    model's own. Default: `MMICL_ENCODER`, or else facebook/dinov2-small."""
    shortlist: int = Field(5, ge=2, le=100)
    """The likeliest labels, among which the model decides."""
    shots: int = Field(1, ge=1, le=100)
    """Demonstrations of each of them: its examples that are nearest to the query."""
    context: float | None = Field(None, ge=0, le=1)
    """The model's share of the vote: 0 is the features alone, and 1 the model alone. Default:
    chosen by leaving examples out."""
    trials: int = Field(24, ge=0)
    """The most left-out examples that the model is asked about, to choose its share."""
