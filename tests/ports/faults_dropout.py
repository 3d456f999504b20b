"""Faults in where dropout acts, how it scales and how it draws its masks."""

import numpy as np

from .correct import Plain
from .encoder import positive_or_one


class DropoutUnscaled(Plain):
    """Kept values are not divided by 1 - p."""

    def gain(self, rate):
        return 1.0


class DropoutKeepsWithRate(Plain):
    """p is taken as the probability of keeping a value."""

    def keep(self, site, shape):
        return ~super().keep(site, shape)

    def gain(self, rate):
        return 1 / rate


class NoDropoutOnWeights(Plain):
    """The rate never reaches the attention kernel."""

    def rate(self, site):
        return 0.0 if site == "weights" else super().rate(site)


class NoDropoutOnHidden(Plain):
    """There is no dropout between the two linear maps."""

    def rate(self, site):
        return 0.0 if site == "hidden" else super().rate(site)


class DropoutInEvaluation(Plain):
    """The attention kernel gets the rate even when dropout is off."""

    def rate(self, site):
        return float(self.config.dropout) if site == "weights" else super().rate(site)


class DropoutRenormalised(Plain):
    """Dropped attention weights are left out of the softmax's denominator too."""

    def dropout(self, site, a):
        a = super().dropout(site, a)
        if site == "weights" and self.rate(site):
            return self.inner(a / positive_or_one(self.total(a)))
        return a


class DropoutBeforeActivation(Plain):
    """The hidden dropout runs before the activation, which commutes only with ReLU."""

    def hidden(self, x):
        return self.store(self.activate(self.dropout("hidden", x)))


class DropoutSharedOverBatch(Plain):
    """The random offset omits the batch index, so all sequences share their masks."""

    def keep(self, site, shape):
        return super().keep(site, shape)[:1]


class DropoutSharedOverHeads(Plain):
    """The random offset omits the head index, so all heads drop the same weights."""

    def keep(self, site, shape):
        keep = super().keep(site, shape)
        return keep[:, :1] if site == "weights" else keep


class DropoutSharedOverResiduals(Plain):
    """Both residual branches use one random offset, and so drop the same elements."""

    def keep(self, site, shape):
        if site == "output":
            return self.saved["keep", "attention"]
        keep = self.saved["keep", site] = super().keep(site, shape)
        return keep


class DropoutSeedNotAdvanced(Plain):
    """Every call starts from the same seed."""

    def encoder_train(self, case):
        self.rng = np.random.default_rng(1)
        return super().encoder_train(case)
