import csv
from dataclasses import replace

import numpy as np
import pytest

from sa_rl import FiniteMDP, envs, load_mdp, solve
from sa_rl.mdp.files import deserialize_model
from sa_rl.mdp.formats.model_npz import serialize_model

HEADER = "idstatefrom,idaction,idstateto,probability,reward\n"
ROWS = "1,1,1,0.25,-1.5\n1,1,2,0.75,1000\n1,2,3,1,0\n2,1,1,1,2\n"
STANDARD_CSV = HEADER + ROWS
FIELDS = "offsets", "probability", "next_state", "reward", "terminated", "start"


@pytest.fixture
def load_csv(tmp_path):
    def load_text(text, encoding="utf-8", **options):
        (tmp_path / "model.csv").write_bytes(text.encode(encoding))
        return load_mdp(tmp_path / "model.csv", **options)

    return load_text


def assert_models_equal(first, second, format_label=lambda label: label):
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name), name)
    for name in "state_labels", "action_labels":
        assert list(map(format_label, getattr(first, name))) == list(
            map(format_label, getattr(second, name))
        )
    assert (first.time_limit, first.estimated) == (second.time_limit, second.estimated)


def test_standard_csv_loads_labels_outcomes_and_start(load_csv):
    mdp = load_csv(STANDARD_CSV)
    assert (list(mdp.state_labels), list(mdp.action_labels)) == ([1, 2, 3], [1, 2])
    assert mdp.outcomes(0, 0) == [(0.25, 0, -1.5, False), (0.75, 1, 1000, False)]
    assert mdp.outcomes(0, 1) == [(1, 2, 0, True)]
    assert mdp.legal.tolist() == [[True, True], [True, False], [False, False]]
    assert mdp.start.tolist() == [0.5, 0.5, 0]
    overridden = load_csv(STANDARD_CSV, start=2, time_limit=7)
    assert (overridden.start.tolist(), overridden.time_limit) == ([0, 1, 0], 7)


CSV_VARIANTS = {
    "decimal commas": STANDARD_CSV.replace(",", ";").replace(".", ","),
    "thousands points": STANDARD_CSV.replace(",", ";").replace(".", ",").replace("1000", "1.000"),
    "thousands commas": STANDARD_CSV.replace("1000", '"1,000"'),
    "semicolons": STANDARD_CSV.replace(",", ";"),
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "aligned": STANDARD_CSV.replace(",", "   "),
    "byte-order mark": "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
    "letter case": "ID State From,IdAction,id_state_to,Probability,REWARD\n" + ROWS,
    "spaces": STANDARD_CSV.replace(",", " , "),
    "empty rows": STANDARD_CSV.replace("\n", "\n\n,,,,\n"),
    "title": "Pumps, 2nd draft\n\n" + STANDARD_CSV,
    "repeated header": STANDARD_CSV.replace("2,1,1,1,2", HEADER + "2,1,1,1,2"),
    "quotes": "\n".join('"' + '","'.join(line.split(",")) + '"' for line in STANDARD_CSV.split()),
    "other order": "\n".join(",".join(line.split(",")[::-1]) for line in STANDARD_CSV.split()),
    "extra columns": "\n".join(f"note {i},{line}," for i, line in enumerate(STANDARD_CSV.split())),
    "fractions": STANDARD_CSV.replace("0.25", "1/4").replace("0.75", "75%").replace("-", "−"),
    "padded ids": HEADER + "01,1,01,0.25,-1.5\n01,1,02,0.75,1000\n01,2,03,1,0\n02,1,01,1,2\n",
    "float ids": STANDARD_CSV.replace("\n1,", "\n1.0,"),
    "split rows": STANDARD_CSV.replace("2,1,1,1,2", "2,1,1,0.5,2\n2,1,1,0.5,2"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variant_loads_the_same_model(load_csv, text):
    assert_models_equal(load_csv(text), load_csv(STANDARD_CSV))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header line"),
        (HEADER, "no rows"),
        (STANDARD_CSV.replace(",reward", ",cost"), "no column reward"),
        (STANDARD_CSV.replace("0.25", "0,25"), "line 2.*6 cells"),
        (STANDARD_CSV[:-3], "line 5.*4 cells"),
        (STANDARD_CSV.replace("1000", ""), "line 3.*reward is not a number"),
        (STANDARD_CSV.replace("1000", "NaN"), "line 3.*reward"),
        (STANDARD_CSV.replace("1,2,3", "1,2,"), "line 4.*idstateto"),
        (STANDARD_CSV.replace("0.75", "0.55"), "state 1, action 1 sum to 0.8"),
        (STANDARD_CSV.replace(",", ";").replace("0.75", "0,75"), "decimal mark"),
        (HEADER + "low,go,low.,1,1\n", "Use one spelling"),
        (HEADER + "low,go,ｌｏｗ,1,1\n", "Use one spelling"),
        (HEADER + "0,a,1,1,1\n1,a,01,1,2\n", "line 3: '01'.*also spelled '1'"),
        (HEADER + "low,go,Low,1,1\n", "both 'low' and 'Low'"),
        (HEADER.replace("\n", ",action\n") + "0,0,0,1,1,1\n", "two columns"),
    ],
)
def test_invalid_csv_error_names_the_cause(load_csv, text, message):
    with pytest.raises(ValueError, match=message):
        load_csv(text)


def test_ambiguous_number_requires_the_decimal_argument(load_csv):
    text = HEADER.replace(",", ";") + "0;0;0;1;1.250\n"
    with pytest.raises(ValueError, match=r"line 2.*ambiguous: 1\.25 or 1250"):
        load_csv(text)
    assert [load_csv(text, decimal=mark).reward[0] for mark in ".,"] == [1.25, 1250]


def test_irregular_row_after_the_sample_is_parsed(load_csv):
    rows = "".join(f"{i},0,{i + 1},1,0.5\n" for i in range(300))
    mdp = load_csv(HEADER + rows + "300,0,end,1,50%\n")
    assert mdp.state_labels[-2:] == ("300", "end")
    assert mdp.reward.tolist() == [0.5] * 301


def test_labels_are_unicode_normalized(load_csv):
    assert load_csv(HEADER + "caf\u00e9,go,cafe\u0301,1,1\n").state_labels == ("café",)


def test_labels_keep_punctuation_with_decimal_commas(load_csv):
    mdp = load_csv(HEADER.replace(",", ";") + "St. Ann;go, slowly;end;1;0,5\n")
    assert (mdp.state_labels[0], mdp.action_labels[0], mdp.reward[0]) == (
        "St. Ann",
        "go, slowly",
        0.5,
    )


def test_non_utf8_file_raises_value_error(load_csv):
    with pytest.raises(ValueError, match="UTF-8"):
        load_csv(STANDARD_CSV, "utf-16")


def test_file_with_several_models_requires_the_model_argument(load_csv):
    text = "idoutcome," + HEADER + "0,0,0,0,1,5\n1,0,0,0,1,7\n"
    with pytest.raises(ValueError, match=r"2 models.*Choose one with model=0"):
        load_csv(text)
    assert [solve(load_csv(text, model=i), 0.9).v[0] for i in (0, 1)] == pytest.approx([50, 70])


MODELS = {
    "garnet": envs.garnet,
    "lake": lambda: FiniteMDP.from_env("FrozenLake-v1"),
    "grid": lambda: envs.gridworld(slip=0.1),
    "estimated": lambda: replace(envs.machine_replacement(), estimated=True),
    "absorbing but continuing": lambda: FiniteMDP.from_outcomes([0, 1], 0, 1, 1, [1, 0]),
    "unmentioned": lambda: FiniteMDP.from_outcomes(2, 1, 1, 2, 1, n_states=4, n_actions=3),
    "late labels": lambda: FiniteMDP.from_outcomes(
        [1, 2], [1, 0], 1, [0, 1], 1, state_labels=["z", "=1+1", "a, b"], action_labels=["@x", "y"]
    ),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_saved_model_loads_bitwise_equal(tmp_path, build):
    mdp = build()
    mdp.save(tmp_path / "m.npz")
    mdp.save(tmp_path / "m.csv")
    assert_models_equal(load_mdp(tmp_path / "m.npz"), mdp)
    assert_models_equal(load_mdp(tmp_path / "m.csv"), mdp, format_label=str)
    cells = [
        cell for row in csv.reader((tmp_path / "m.csv").read_text().splitlines()) for cell in row
    ]
    assert not any(cell.startswith(("=", "@")) for cell in cells)


def test_object_labels_load_from_npz_as_text(tmp_path):
    labels = [frozenset({1}), (np.int64(2), "a")]
    FiniteMDP.from_outcomes(0, 0, 1, 1, 1, state_labels=labels).save(tmp_path / "m.npz")
    assert load_mdp(tmp_path / "m.npz").state_labels == ("frozenset({1})", (2, "a"))


def test_default_model_is_saved_with_the_standard_columns(tmp_path):
    envs.garnet().save(tmp_path / "m.csv")
    assert (tmp_path / "m.csv").read_text().startswith(HEADER)


def test_npz_with_transition_and_reward_arrays_loads(tmp_path):
    np.savez(tmp_path / "m.npz", P=np.full((1, 2, 2), 0.5), R=[1, 3])
    assert solve(load_mdp(tmp_path / "m.npz"), 0.5).v == pytest.approx([3, 5])


def test_corrupted_arrays_raise_value_error():
    arrays = serialize_model(envs.garnet(), "model/")
    arrays["model/next_state"] = arrays["model/next_state"] + 5
    with pytest.raises(ValueError, match=r"damaged.*next state"):
        deserialize_model(arrays, "model/")


def test_labels_that_collide_in_csv_raise_value_error(tmp_path):
    with pytest.raises(ValueError, match="indistinguishable"):
        FiniteMDP.from_outcomes(0, 0, 1, 1, 1, state_labels=["1", "01"]).save(tmp_path / "m.csv")


def test_start_distribution_is_keyed_by_label(load_csv):
    assert load_csv(STANDARD_CSV, start={2: 0.75, 1: 0.25}).start.tolist() == [0.25, 0.75, 0]
    with pytest.raises(ValueError, match="start names 4"):
        load_csv(STANDARD_CSV, start={4: 1.0})
    with pytest.raises(TypeError, match="dict of probabilities by label"):
        load_csv(STANDARD_CSV, start=[1, 2])
