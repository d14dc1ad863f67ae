"""The policy: an LSTM that makes a space's decisions one by one, given a budget."""

import numpy as np
import torch
from torch import Tensor, nn

from latency_tables.base.arrays import Floats
from latency_tables.spaces.choices import Encoded
from latency_tables.spaces.space import Space
from pfnas_client.search.features import decision_sizes, decisions

_WIDTH = 64
_DIRECT_GAIN = 8.0  # lets the direct terms learn faster than the LSTM at one learning rate


def blend(anchors: list[float], budgets: Floats) -> Tensor:
    """Budgets x anchors: one-hot at an anchor, and linear between two."""
    columns = [np.interp(budgets, anchors, row) for row in np.eye(len(anchors))]
    return torch.from_numpy(np.column_stack(columns)).float()


class Controller(nn.Module):
    """In the paper's, the budget is only the first input. A `direct` one has it at every step."""

    def __init__(self, space: Space, anchors: list[float], direct: bool) -> None:
        super().__init__()
        self.space, self.anchors, self._direct = space, anchors, direct
        sizes = decision_sizes(space)
        # The resolution, then the choices in the order that the network uses them.
        used = (lookup.variable for slot in space.slots for lookup in reversed(slot.lookups))
        self.order = list(dict.fromkeys([len(sizes) - 1, *used, *range(len(sizes))]))
        sizes = sizes[self.order]
        steps, options = len(sizes), int(sizes.max())
        self._absent = torch.from_numpy(np.arange(options) >= sizes[:, None]) * -1e9
        self._first_token = torch.arange(steps) * options
        self.budgets = nn.Parameter(torch.randn(len(anchors), _WIDTH) * (0.1 if direct else 1))
        self.tokens = nn.Embedding(steps * options, _WIDTH)
        self.lstm = nn.LSTM(_WIDTH, _WIDTH)
        self.heads = nn.Parameter(torch.zeros(steps, _WIDTH, options))
        self.leanings = nn.Parameter(
            torch.zeros(len(anchors), steps, options), requires_grad=direct
        )

    def _conditioned(self, budgets: Floats) -> tuple[Tensor, Tensor]:
        mix = blend(self.anchors, budgets)
        leaning = torch.einsum("bk,kso->sbo", mix, self.leanings) * _DIRECT_GAIN
        return mix @ self.budgets, leaning + self._absent[:, None]

    @torch.no_grad()
    def sample(self, budgets: Floats, rng: np.random.Generator) -> Encoded:
        """One net for each budget, with no masking and no rejection."""
        budget, bias = self._conditioned(budgets)
        bias = bias + torch.from_numpy(rng.gumbel(size=bias.shape)).float()
        x, picks = budget, []
        state = (torch.zeros_like(x), torch.zeros_like(x))
        for step in range(len(self.order)):
            state = torch.lstm_cell(x, state, *self.lstm.parameters())
            picks.append(torch.addmm(bias[step], state[0], self.heads[step]).argmax(dim=1))
            x = self.tokens.weight[picks[-1] + self._first_token[step]]
            x = x + budget if self._direct else x
        nets = np.empty((len(budgets), len(picks)), np.int16)
        nets[:, self.order] = torch.stack(picks, dim=1).numpy()
        nets[:, -1] = np.array(self.space.resolutions)[nets[:, -1]]
        return nets

    def forward(self, nets: Encoded, budgets: Floats) -> tuple[Tensor, Tensor]:
        """Steps x nets: the log-probability of each decision made, and each step's entropy."""
        budget, bias = self._conditioned(budgets)
        picks = torch.from_numpy(decisions(self.space, nets)[:, self.order].T)
        later = self.tokens((picks + self._first_token[:, None])[:-1])
        hidden = self.lstm(torch.cat([budget[None], later + budget if self._direct else later]))[0]
        # The options go first: a softmax over a short last axis is slow.
        logs = torch.baddbmm(bias, hidden, self.heads).permute(2, 0, 1).contiguous().log_softmax(0)
        return logs.gather(0, picks[None])[0], -(logs.exp() * logs).sum(0)
