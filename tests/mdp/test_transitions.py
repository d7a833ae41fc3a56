import numpy as np
import pytest
from gymnasium.spaces import Discrete, Tuple

from sa_rl import FiniteMDP, Transitions, envs
from sa_rl.mdp.spaces import index_space

STATE_INDEX, ACTION_INDEX = index_space(Discrete(3)), index_space(Discrete(2))


def read_csv(tmp_path, text):
    (tmp_path / "dataset.csv").write_text(text, encoding="utf-8")
    return Transitions.from_csv(tmp_path / "dataset.csv")


def test_discontinuity_marks_the_row_as_truncated():
    dataset = Transitions([0, 1, 0, 2, 2], [0] * 5, [1] * 5, [1, 2, 1, 2, 0], [0, 0, 1, 0, 0])
    rows = dataset.convert_to_indices(STATE_INDEX, ACTION_INDEX)
    assert rows.truncated.tolist() == [False, True, False, False, True]
    assert [x.dtype.name for x in rows[:6]] == [
        "int64",
        "int64",
        "float64",
        "int64",
        "bool",
        "bool",
    ]


def test_continuous_observations_detect_discontinuities():
    dataset = Transitions(
        [[0, 0], [1, 0], [2, 5]], [0] * 3, [0] * 3, [[1, 0], [2, 0], [3, 0]], [0] * 3
    )
    assert dataset.convert_to_indices(None, ACTION_INDEX).truncated.tolist() == [False, True, True]


def test_composite_observations_parse_from_lists_and_text(tmp_path):
    pairs = index_space(Tuple([Discrete(2, start=5), Discrete(2)]))
    list_dataset = Transitions([(6, 0)], [1], [0], [(5, 1)], [False])
    csv_dataset = read_csv(
        tmp_path, 'state,action,reward,next_state,terminated\n"(6, False)",1,0,[5 1],0\n'
    )
    for dataset in list_dataset, csv_dataset:
        rows = dataset.convert_to_indices(pairs, ACTION_INDEX)
        assert (rows.states.tolist(), rows.next_states.tolist()) == ([2], [1])


def test_csv_labels_map_to_model_indices(tmp_path):
    dataset = read_csv(
        tmp_path,
        "Episode;State;Action;Reward;Next state;Terminated;Behaviour probability\n"
        "1;0;wait;0,5;1;FALSE;0,25\n2;1;cut;1;0;FALSE;0,75\n2;0;cut;0;0;TRUE;1\n",
    )
    rows = dataset.convert_to_indices(STATE_INDEX, ACTION_INDEX, envs.forest())
    assert rows.actions.tolist() == [0, 1, 1]
    assert rows.rewards.tolist() == [0.5, 1, 0]
    assert rows.truncated.tolist() == [True, False, False]
    assert rows.behavior_probabilities.tolist() == [0.25, 0.75, 1]


def test_ambiguous_integers_require_the_labelled_argument():
    mdp = FiniteMDP.from_outcomes(
        [0, 1, 2], 0, 1, [1, 2, 0], 1, n_actions=2, state_labels=[1, 2, 3]
    )

    def get_first_state(state, next_state, **options):
        dataset = Transitions([state], [0], [1], [next_state], [False], **options)
        return dataset.convert_to_indices(STATE_INDEX, ACTION_INDEX, mdp).states[0]

    assert [get_first_state(2, 3), get_first_state(0, 1)] == [1, 0]
    assert [get_first_state(1, 2, labelled=True), get_first_state(1, 2, labelled=False)] == [0, 1]
    with pytest.raises(ValueError, match="labelled=True"):
        get_first_state(1, 2)


def test_done_column_requires_a_truncated_column(tmp_path):
    with pytest.raises(ValueError, match="time limit"):
        read_csv(tmp_path, "s,a,r,s',done\n0,0,1,1,1\n")
    dataset = read_csv(tmp_path, "s,a,r,s',done,truncated\n0,0,1,1,1,1\n0,0,1,1,1,0\n")
    assert dataset.terminated.tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": [0]}, "states has 1 rows"),
        ({"states": [0, 3]}, "Row 1 has 3, not one of 0, 1, 2"),
        ({"actions": [0, "jump"]}, "'jump'|real numbers"),
        ({"actions": [0, 1]}, "Row 1 takes action 1 in state 1"),
        ({"next_states": [1, 2]}, "must be terminated"),
        ({"rewards": [0, np.nan]}, "row 1 is nan"),
        ({"terminated": [0, 2]}, "terminated must hold"),
        ({"behavior_probabilities": [1, 0]}, "row 1 is 0"),
    ],
)
def test_invalid_dataset_raises_value_error(change, message):
    mdp = FiniteMDP.from_outcomes([0, 1], 0, 1, [1, 0], 1, n_states=3, n_actions=2)
    columns = {"states": [0, 1], "actions": [0, 0], "rewards": [0, 0], "next_states": [1, 0]}
    with pytest.raises(ValueError, match=message):
        Transitions(**columns | {"terminated": [0, 0]} | change).convert_to_indices(
            STATE_INDEX, ACTION_INDEX, mdp
        )


def list_rows(dataset):
    columns = dataset.states, dataset.next_states, dataset.terminated, dataset.truncated
    return np.column_stack(columns).tolist()


@pytest.mark.parametrize(
    "header",
    ["s,a,r,sp", "states,actions,rewards,next_states", "observations,a,r,next_observations"],
)
def test_no_row_terminates_without_a_termination_column(tmp_path, header):
    assert list_rows(read_csv(tmp_path, f"{header}\n1,0,0.5,2\n")) == [[1, 2, 0, 0]]


def test_next_states_do_not_cross_episodes(tmp_path):
    text = "episode,s,a,r,terminals\n1,0,0,0,0\n1,1,0,0,0\n2,5,0,0,0\n2,6,0,1,1\n3,7,0,0,0\n"
    assert list_rows(read_csv(tmp_path, text)) == [[0, 1, 0, 1], [5, 6, 0, 0], [6, 6, 1, 0]]


@pytest.mark.parametrize("header", ["s,a,r,successor", "s,a,r,s2", "s,a,r,finished"])
def test_unrecognized_optional_heading_raises_value_error(tmp_path, header):
    with pytest.raises(ValueError, match="Rename it to"):
        read_csv(tmp_path, f"{header}\n0,0,0,1\n1,0,0,1\n")


def test_extra_observation_is_the_last_next_state():
    assert list_rows(Transitions([3, 4, 5], [0, 0], [0, 0])) == [[3, 4, 0, 0], [4, 5, 0, 0]]


def test_extra_observation_per_episode_is_its_final_state():
    dataset = Transitions([0, 1, 2, 7, 8], [0] * 3, [0] * 3, truncated=[0, 1, 0])
    assert list_rows(dataset) == [[0, 1, 0, 0], [1, 2, 0, 1], [7, 8, 0, 0]]
    with pytest.raises(ValueError, match="states has 6 rows and rewards has 3"):
        Transitions(range(6), [0] * 3, [0] * 3)


def test_columns_are_read_only_copies():
    integers, rewards, flags, cells = np.zeros(2, int), np.zeros(2), np.zeros(2, bool), [[0], [0]]
    dataset = Transitions({"x": integers}, integers, rewards, cells, flags)
    integers[0], rewards[0], flags[0], cells[0][0] = 1, 1.0, True, 1
    assert dataset.next_states == [[0], [0]]
    for column in dataset.states["x"], dataset.actions, dataset.rewards, dataset.terminated:
        assert not column.any()
        assert not column.flags.writeable
