"""Learns to rank items with a Spearman loss, which `soft_rank` makes differentiable."""

import torch
from torch import Tensor

from gradmark.ops.sorting import soft_rank

FEATURES, ITEMS = 8, 20


def make_lists(count: int, taste: Tensor) -> tuple[Tensor, Tensor]:
    """Lists of items and their true ranks. The scores behind the ranks stay hidden."""
    items = torch.randn(count, ITEMS, FEATURES)
    scores = items @ taste + 2 * items[..., 0].abs() + 0.3 * torch.randn(count, ITEMS)
    return items, soft_rank(scores, regularization_strength=0)


def spearman(scores: Tensor, true_ranks: Tensor, strength: float) -> Tensor:
    """The correlation of the ranks, averaged over the lists. A strength of 0 makes it exact."""
    middle = (ITEMS + 1) / 2
    ranks = soft_rank(scores, regularization_strength=strength)
    return torch.cosine_similarity(ranks - middle, true_ranks - middle, dim=-1).mean()


def main() -> None:
    torch.manual_seed(0)
    taste = torch.randn(FEATURES)
    items, ranks = make_lists(256, taste)
    held_out_items, held_out_ranks = make_lists(256, taste)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1), torch.nn.Flatten()
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for step in range(101):
        if step % 20 == 0:
            with torch.no_grad():
                correlation = spearman(model(held_out_items), held_out_ranks, strength=0)
            print(f"step {step:3}: held-out rank correlation {correlation:6.3f}")
        optimizer.zero_grad()
        (-spearman(model(items), ranks, strength=0.1)).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
