import pytest

from sa_rl import FiniteMDP, solve


def test_gamblers_problem_has_the_values_of_bold_play():
    def list_outcomes(capital, stake):
        won, lost = capital + stake, capital - stake
        return [(0.4, won, won == 8, won == 8), (0.6, lost, 0, lost == 0)]

    mdp = FiniteMDP.from_function(
        list_outcomes, 3, lambda capital: range(1, min(capital, 8 - capital) + 1)
    )
    assert mdp.state_labels == tuple(range(9))
    assert mdp.action_labels == (1, 2, 3, 4)
    assert mdp.legal.sum(axis=1).tolist() == [0, 1, 2, 3, 4, 3, 2, 1, 0]
    assert solve(mdp, 1).v[[2, 4, 6]] == pytest.approx([0.16, 0.4, 0.64])


def test_states_are_any_hashable_values():
    table = {"home": [(1, ("road", 1), 2), (0, "nowhere", 5)], ("road", 1): [(1, None, 3)]}
    mdp = FiniteMDP.from_function(lambda state, _: table.get(state), {"home": 1.0}, ["go"])
    assert mdp.state_labels == ("home", ("road", 1), None)
    assert mdp.terminated.tolist() == [False, True]
    assert solve(mdp, 0.5).v[0] == pytest.approx(3.5)


def test_exceeding_max_states_raises_value_error():
    with pytest.raises(ValueError, match="max_states=100"):
        FiniteMDP.from_function(lambda n, _: [(1, n + 1, 0)], 0, 1, max_states=100)


@pytest.mark.parametrize("result", [[(1, [0], 0)], (1, 0, 0), [(1, 0)]])
def test_malformed_outcome_error_names_the_call(result):
    with pytest.raises(TypeError, match=r"outcomes\(0, 0\)"):
        FiniteMDP.from_function(lambda *_: result, 0, 1)
