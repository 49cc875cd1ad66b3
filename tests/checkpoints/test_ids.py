"""A weight that is indexed by ids is never reused under another numbering."""

import numpy as np
import pytest
import tensorflow as tf

import sparktf
from sparktf._checkpoints._model_spec import ModelSpec
from sparktf._checkpoints._variables import numeric_variables
from sparktf._compat._flavour import load_flavour
from sparktf._training.loop._table_ids import ids_of_model
from sparktf._training.step._graph import Traced

IDS = np.array([10, 20, 30, 40, 50, 60])


def lookup(k, ids, **options):
    return k.layers.IntegerLookup(vocabulary=list(map(int, ids)), **options)


def rows(x=IDS, y=IDS):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(3)


def one_hot(k, ids):
    return (
        [lookup(k, ids, output_mode="one_hot"), k.layers.Dense(9), k.layers.Dense(1)],
        rows(),
        [0],
    )


def one_hot_in_the_pipeline(k, ids):
    layer = lookup(k, ids, output_mode="one_hot")
    return [k.layers.Dense(9), k.layers.Dense(1)], rows().map(lambda x, y: (layer(x), y)), [0]


def table_after_the_pipeline(k, ids):
    layer = lookup(k, ids)
    data = rows().unbatch().map(lambda x, y: (layer(x), y)).shuffle(3).batch(2)
    return [k.layers.Embedding(50, 9), k.layers.Dense(1)], data, [0]


def lookups_of_two_types_in_an_inner_dataset(k, ids):
    words, layer = k.layers.StringLookup(vocabulary=["a"]), lookup(k, ids)

    def inner(x, y):
        return tf.data.Dataset.from_tensors((x, y)).map(
            lambda x, y: (layer(x), words(tf.as_string(y)))
        )

    return (
        [k.layers.Embedding(50, 2), k.layers.Normalization(axis=None)],
        rows().flat_map(inner),
        [0],
    )


def softmax_over_ids(k, ids):
    layer = lookup(k, ids)
    data = rows(np.ones((6, 2), "float32")).map(lambda x, y: (x, layer(y)))
    return [k.layers.Dense(9), k.layers.Dense(7, "softmax")], data, [2, 3]


def hashed(k, ids):
    return [k.layers.Hashing(5, salt=int(ids[0])), k.layers.Embedding(5, 2)], rows(), [0]


def only_the_second_table(k, ids):
    class Two(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.lookups = [lookup(k, IDS[[1, 0, 2, 3, 4, 5]]), lookup(k, ids)]
            self.tables = [k.layers.Embedding(7, 9, mask_zero=True) for _ in range(2)]

        def call(self, x):
            return self.tables[0](self.lookups[0](x)) + self.tables[1](self.lookups[1](x))

    return [Two(), k.layers.Dense(1)], rows(), [1]


CASES = [
    one_hot,
    one_hot_in_the_pipeline,
    table_after_the_pipeline,
    lookups_of_two_types_in_an_inner_dataset,
    softmax_over_ids,
    hashed,
    only_the_second_table,
]


def traced(flavour, case, ids):
    keras, k = load_flavour(flavour), __import__(flavour)
    layers, data, indexed = case(k, ids)
    model = k.Sequential(
        [k.Input(data.element_spec[0].shape[1:], dtype=data.element_spec[0].dtype), *layers]
    )
    model.compile("adam", "sparse_categorical_crossentropy" if case is softmax_over_ids else "mse")
    model.optimizer.build(model.trainable_weights)
    step = tf.function(lambda *batch: model.train_step(batch)).get_concrete_function(
        *data.element_spec
    )
    return keras, model, ids_of_model(keras, model, Traced(step), data), indexed


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("flavour", ["keras", "tf_keras"])
def test_just_the_weights_that_ids_index_change_with_them(flavour, case):
    keras, model, ids, indexed = traced(flavour, case, IDS)
    facts = {
        **ModelSpec.of(keras, model, ids).to_manifest(),
        "numberings": [one.fingerprint for one in ids.all],
    }
    for order, want in ((IDS, []), (IDS[::-1], indexed)):
        _, model, ids, _ = traced(flavour, case, order)
        weights = enumerate(numeric_variables(keras.weights(model)))
        assert [at for at, weight in weights if ids.changed(weight, facts, at)] == want


@pytest.mark.slow
def test_a_warm_start_refuses_a_renumbered_one_hot_and_takes_the_same(tmp_path):
    def fit(orders, rate):
        import keras

        found = []
        for ids in orders:
            model = keras.Sequential([keras.Input([], dtype="int64"), *one_hot(keras, ids)[0]])
            model.compile(keras.optimizers.SGD(rate), "mse")
            try:
                model.fit(IDS, IDS / 60, verbose=0)
                found.append(model(IDS).numpy().tolist())
            except sparktf.SparkTFError as error:
                found.append(str(error))
        return found

    local = {"num_slots": 1, "local_mode": True}
    (want,) = sparktf.MirroredStrategyRunner(**local, checkpoint_dir=tmp_path).run(
        fit, orders=[IDS], rate=0.1
    )
    runner = sparktf.MirroredStrategyRunner(**local, warm_start=tmp_path)
    refusal, found = runner.run(fit, orders=[IDS[::-1], IDS], rate=0.0)
    assert "indexed by ids that may be renumbered" in refusal and found == want
    with pytest.raises(sparktf.TrainingError, match="warm_start loaded nothing"):
        runner.run(lambda: None)


@pytest.mark.slow
def test_embeddings_of_a_model_need_the_vocabulary_of_that_table(spark):
    import keras

    own, other = (sparktf.Vocabulary.from_ids(ids) for ids in (list("abc"), list("cab")))
    given, lookups = (
        keras.Input([], dtype="string"),
        [own.layer(keras), other.layer(keras), own.layer(keras, mask_token="")],
    )
    tables = [keras.layers.Embedding(5, 1, name=name) for name in ("own", "other", "masked")]
    model = keras.Model(
        given, [table(one(given)) for table, one in zip(tables, lookups, strict=True)]
    )
    found = dict(sparktf.embeddings(model, "own", own).collect())
    assert [found[name] for name in "abc"] == model(tf.constant(list("abc")))[0].numpy().tolist()
    for name in ("other", "masked"):
        with pytest.raises(sparktf.DataError, match="numbers the ids otherwise"):
            sparktf.embeddings(model, name, own)
