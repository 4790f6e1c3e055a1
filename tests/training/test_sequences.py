import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrl_groupstack.training.networks.layers import Memory
from torchrl_groupstack.training.networks.sequences import EpisodeStates, cut_into_sequences


def done_after(lengths):
    return torch.tensor([[step == n - 1] for n in lengths for step in range(n)])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 5))
def test_sequences_hold_every_row_once_and_never_span_two_runs(lengths, length):
    expected, start = [], 0
    for n in lengths:
        run = list(range(start, start + n))
        expected += [run[i : i + length] for i in range(0, n, length)]
        start += n
    rows, real = cut_into_sequences(done_after(lengths), length)
    assert [row[kept].tolist() for row, kept in zip(rows, real, strict=True)] == expected
    assert rows[:, -1].tolist() == [sequence[-1] for sequence in expected]


@torch.no_grad()
def test_a_state_follows_its_episode_over_sequences_runs_and_batches():
    memory, states = Memory(3, 4), EpisodeStates()
    latest = {}
    for runs in ([(7, 5), (7, 2), (8, 1)], [(9, 4), (8, 7), (7, 3)]):
        episodes = torch.tensor([episode for episode, n in runs for _ in range(n)])
        inputs = torch.randn(len(episodes), 2, 3)
        rows, real = cut_into_sequences(done_after([n for _, n in runs]), 3)
        before, after = states.follow(memory, inputs, rows, real, episodes)
        for row, episode in enumerate(episodes.tolist()):
            state = latest.get(episode, torch.zeros(2, 4))
            if row in rows[:, 0]:
                torch.testing.assert_close(before[rows[:, 0] == row][0], state)
            _, latest[episode] = memory.sequence(inputs[row, :, None], state)
            torch.testing.assert_close(after[row], latest[episode])
        states.forget(torch.tensor([8]))
        del latest[8]
