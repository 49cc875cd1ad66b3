"""A model that was trained on padded rows is scored on such rows, or refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import sparktf
from sparktf import Features, Pad
from tests import sessions
from tests.stacks import on_both

pytestmark = [pytest.mark.slow, on_both]
ITEMS = sparktf.Vocabulary.from_ids([0, 1, 2])
LEFT = Features("seen", pad={"seen": Pad(4, side="left")})


def frame():
    return sessions.session().sql("select array(1L) seen, array(1L) other, 0F y")


def weighed(flavour=keras):
    """The item 1 gives 3.25 after padding to 4 on the left, and 4 unpadded."""
    given = flavour.Input([None], name="history")
    rows = flavour.layers.Reshape((-1, 1))(given)
    mean = flavour.layers.GlobalAveragePooling1D()(rows)
    last = flavour.layers.Reshape((1,))(rows[:, -1])
    total = flavour.layers.Dense(1, None, False, "ones")(last * 3 + mean)
    return compiled(flavour.Model(given, total), flavour)


def compiled(model, flavour=keras):
    model.compile(flavour.optimizers.SGD(0.0), "mse")
    return model


def with_lookup(flavour=keras, has_lookup=True):
    layers = flavour.layers
    lookup = [ITEMS.layer(flavour)] if has_lookup else []
    rest = [layers.Embedding(4, 1), layers.GlobalAveragePooling1D()]
    given = flavour.Input([None], dtype="int64", name="seen")
    return compiled(flavour.Sequential([given, *lookup, *rest]), flavour)


def train(rows, folder):
    import tf_keras

    def fitted(model, features, prepare=None):
        data = rows.dataset(1, features=features, label="y")
        try:
            model.fit(data.map(prepare) if prepare else data, verbose=0)
        except sparktf.DataError as error:
            return str(error)
        return model

    tower = weighed()
    outer = compiled(keras.Sequential([keras.Input([None]), tower]))
    found = {
        "keras": fitted(weighed(), LEFT),
        "tf_keras": fitted(weighed(tf_keras), LEFT),
        "label mapped": fitted(weighed(), LEFT, lambda x, y: (x, y + 1)),
        "mapped": fitted(weighed(), LEFT, lambda x, y: (x * 1, y)),
        "outer": fitted(outer, LEFT),
        "own loop": weighed(),
        "preprocessed": fitted(
            weighed(), Features("seen", pad=LEFT.pad, preprocess=lambda x: x * 2)
        ),
        "unknown": fitted(with_lookup(), Features("seen", pad={"seen": Pad(4, ITEMS.unknown)})),
    }
    lookup = ITEMS.layer(keras)
    found["refused"] = [
        fitted(with_lookup(), LEFT),
        fitted(with_lookup(tf_keras), LEFT),
        fitted(with_lookup(has_lookup=False), LEFT, lambda x, y: (lookup(x), y)),
    ]
    found["keras"].save(f"{folder}/saved.keras")
    found["keras"].export(f"{folder}/exported", verbose=False)
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("padding")
    rows = sparktf.make_spark_converter(frame())
    found = sparktf.MirroredStrategyRunner(num_slots=1).run(train, rows=rows, folder=folder)
    return {**found, "saved": folder / "saved.keras", "exported": folder / "exported"}


def scored(model, inputs="seen", **options):
    return sparktf.score(frame(), model, inputs=inputs, **options).first().prediction


@pytest.mark.parametrize("name", ["keras", "tf_keras", "label mapped", "saved"])
def test_the_padding_of_training_is_applied(trained, name):
    assert scored(trained[name]) == 3.25


def test_in_a_udf_an_export_and_a_copy_too(trained, tmp_path):
    model = trained["keras"]
    assert frame().select(sparktf.predict_udf(model)("other")).first()[0] == 3.25
    sparktf.save_model(model, tmp_path / "m")
    sparktf.export(sparktf.load_model(tmp_path / "m"), tmp_path / "1")
    (served,) = (
        tf.saved_model.load(str(tmp_path / "1"))
        .signatures["serving_default"](seen=tf.ones([1, 1]))
        .values()
    )
    assert served == 3.25 and scored(model, ragged="seen") == 4


@pytest.mark.parametrize("name", ["mapped", "own loop", "exported", "tower"])
def test_where_it_is_not_known_how_they_reached_the_model_it_must_be_said(trained, name):
    model = trained["outer"].layers[0] if name == "tower" else trained[name]
    for column in ("seen", "other"):
        with pytest.raises(sparktf.DataError, match="trained on the column 'seen' with Pad"):
            scored(model, column)
    assert scored(model, LEFT) == 3.25


def test_other_padding_and_missing_preprocessing_are_refused(trained):
    with pytest.raises(sparktf.DataError, match="on the left in training, and here .* right"):
        scored(trained["keras"], pad={"seen": 4})
    with pytest.raises(sparktf.DataError, match="Features that have preprocess="):
        scored(trained["preprocessed"], LEFT)
    assert scored(trained["preprocessed"], preprocess=lambda x: x * 2) == 6.5


def test_a_padding_value_that_a_lookup_knows(trained, tmp_path):
    import tf_keras

    said = "padded with 0, which the model's lookup knows as an id(?s:.*)vocabulary.unknown"
    for message in trained["refused"]:
        assert "vocabulary.unknown" in message and "'seen'" in message
    table = trained["unknown"].get_weights()[-1]
    assert np.isclose(scored(trained["unknown"]), (table[2] + 3 * table[0]) / 4)
    looking_up = Features("seen", pad=LEFT.pad, preprocess=ITEMS.layer(keras))
    handing_on = Features("seen", pad=LEFT.pad, preprocess=lambda x: x[:, 1:])
    for model, features in [
        (with_lookup(tf_keras), LEFT),
        (with_lookup(has_lookup=False), looking_up),
        (with_lookup(), handing_on),
    ]:
        with pytest.raises(sparktf.DataError, match=said):
            scored(model, features)
    with pytest.raises(sparktf.DataError, match=said):
        sparktf.export(with_lookup(), tmp_path / "m", LEFT)
    assert not list(tmp_path.iterdir())
