"""The binomial and the multinomial log loss. `make_loss` is the only choice between them."""

from fastlr.losses.base import Loss, subtract_targets
from fastlr.losses.binomial import BinomialLoss
from fastlr.losses.multinomial import MultinomialLoss

__all__ = ["Loss", "make_loss", "subtract_targets"]


def make_loss(output_count: int) -> Loss:
    """Return the loss of a model with `output_count` rows of coefficients."""
    return BinomialLoss() if output_count == 1 else MultinomialLoss(output_count)
