"""The policy: an LSTM that makes a space's decisions one by one, given a budget.

It has a learned embedding for each of a few budgets, which are called anchors. Any other budget
gets a blend of the embeddings of the two anchors around it.
"""

import numpy as np
import torch
from torch import Tensor, nn

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.search.features import decision_sizes, decisions

_WIDTH = 64
_DIRECT_GAIN = 8.0  # This lets the direct terms learn faster than the LSTM, at one learning rate.
_IMPOSSIBLE_LOGIT = -1e9


def anchor_weights(anchors: list[float], budgets: Floats) -> Tensor:
    """Returns a row for each budget. It is one-hot at an anchor, and linear between two."""
    columns = [np.interp(budgets, anchors, row) for row in np.eye(len(anchors))]
    return torch.from_numpy(np.column_stack(columns)).float()


class Controller(nn.Module):
    """Draws nets for budgets.

    In the paper's controller, the budget's embedding is only the first input. A `direct` one adds
    it to every input, and also learns a term for each anchor that goes straight to the logits.

    Saved controllers depend on the names of the parameters.
    """

    def __init__(self, space: Space, anchors: list[float], direct: bool) -> None:
        super().__init__()
        self.space, self.anchors, self._direct = space, anchors, direct
        self.order = _decision_order(space)
        """The column of an encoded net that each step decides."""
        sizes = decision_sizes(space)[self.order]
        steps, options = len(sizes), int(sizes.max())
        self._mask = torch.from_numpy(np.arange(options) >= sizes[:, None]) * _IMPOSSIBLE_LOGIT
        self._first_token = torch.arange(steps) * options

        self.budgets = nn.Parameter(torch.randn(len(anchors), _WIDTH) * (0.1 if direct else 1))
        """The embedding of each anchor."""
        self.tokens = nn.Embedding(steps * options, _WIDTH)
        """The embedding of each option of each step, which is the next step's input."""
        self.lstm = nn.LSTM(_WIDTH, _WIDTH)
        self.heads = nn.Parameter(torch.zeros(steps, _WIDTH, options))
        """For each step, the map from the LSTM's output to the logits."""
        self.leanings = nn.Parameter(
            torch.zeros(len(anchors), steps, options), requires_grad=direct
        )
        """The direct terms: how far each anchor leans towards each option."""

    @torch.no_grad()
    def sample(self, budgets: Floats, rng: np.random.Generator) -> Encoded:
        """Returns one net for each budget. Nothing checks that a net meets its budget."""
        embedding, bias = self._condition_on(budgets)
        # With Gumbel noise on the logits, their argmax is a draw from their softmax.
        bias = bias + torch.from_numpy(rng.gumbel(size=bias.shape)).float()
        inputs, picks = embedding, []
        hidden, cell = torch.zeros_like(inputs), torch.zeros_like(inputs)
        for step in range(len(self.order)):
            hidden, cell = torch.lstm_cell(inputs, (hidden, cell), *self.lstm.parameters())
            picks.append(torch.addmm(bias[step], hidden, self.heads[step]).argmax(dim=1))
            inputs = self.tokens.weight[picks[-1] + self._first_token[step]]
            if self._direct:
                inputs = inputs + embedding
        nets = np.empty((len(budgets), len(picks)), np.int16)
        nets[:, self.order] = torch.stack(picks, dim=1).numpy()
        nets[:, -1] = np.array(self.space.resolutions)[nets[:, -1]]
        return nets

    def forward(self, nets: Encoded, budgets: Floats) -> tuple[Tensor, Tensor]:
        """Returns each decision's log-probability and each step's entropy, both as steps x nets."""
        embedding, bias = self._condition_on(budgets)
        picks = torch.from_numpy(decisions(self.space, nets)[:, self.order].T)
        later_inputs = self.tokens((picks + self._first_token[:, None])[:-1])
        if self._direct:
            later_inputs = later_inputs + embedding
        hidden, _ = self.lstm(torch.cat([embedding[None], later_inputs]))
        # The options become the first axis, because a softmax over a short last axis is slow.
        logits = torch.baddbmm(bias, hidden, self.heads).permute(2, 0, 1).contiguous()
        log_probabilities = logits.log_softmax(0)
        of_picks = log_probabilities.gather(0, picks[None])[0]
        return of_picks, -(log_probabilities.exp() * log_probabilities).sum(0)

    def _condition_on(self, budgets: Floats) -> tuple[Tensor, Tensor]:
        """Returns each budget's embedding, and what to add to its logits at each step."""
        weights = anchor_weights(self.anchors, budgets)
        direct_terms = torch.einsum("bk,kso->sbo", weights, self.leanings) * _DIRECT_GAIN
        return weights @ self.budgets, direct_terms + self._mask[:, None]


def _decision_order(space: Space) -> list[int]:
    """Returns the resolution's column, and then the choices' in the order that a net uses them."""
    resolution = len(space.choices.sizes)
    used = (lookup.variable for slot in space.slots for lookup in reversed(slot.lookups))
    return list(dict.fromkeys([resolution, *used, *range(resolution)]))
