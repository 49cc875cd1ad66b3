"""Classify JPEG files, with a pretrained ResNet and one function for training and for scoring.

    python examples/images.py FOLDER

FOLDER has a folder of .jpg files for each class. It needs `keras-hub`, `huggingface_hub` and
`safetensors`. The driver downloads timm's ResNet-18 (Wightman et al. 2021; Apache-2.0).
"""

import sys

import keras
import keras_hub
import tensorflow as tf
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import sparktf

SIZE = 64  # 224 suits photographs better, and takes twelve times as long
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of what the ResNet has seen


def decode(contents, labels):
    def one(content):
        return tf.image.resize(tf.io.decode_jpeg(content, channels=3), (SIZE, SIZE))

    images = tf.map_fn(one, contents, fn_output_signature="float32")
    return (images / 255 - MEAN) / DEVIATION, labels


def main(folder):
    spark = (
        SparkSession.builder.master("local[2]").config("spark.driver.memory", "2g").getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    files = spark.read.load(folder, "binaryFile", pathGlobFilter="*.jpg", recursiveFileLookup=True)
    files = files.select("path", "content", F.element_at(F.split("path", "/"), -2).alias("kind"))
    kinds = sparktf.build_vocabulary(files, "kind")
    files = kinds.encode(files, "kind", "label")
    is_held_out = F.pmod(F.hash("content"), 5) == 0
    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    backbone.trainable = False

    def fit(train):
        given = keras.Input([SIZE, SIZE, 3])
        features = keras.layers.GlobalAveragePooling2D()(backbone(given))
        model = keras.Model(given, keras.layers.Dense(len(kinds), "softmax")(features))
        model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
        batches = train.dataset(32, features="content", label="label", shuffle=True)
        model.fit(batches.map(decode), epochs=3, verbose=2)
        return model

    model = sparktf.MirroredStrategyRunner(num_slots=2).run(fit, train=files.where(~is_held_out))
    scored = sparktf.score(files.where(is_held_out), model, inputs="content", preprocess=decode)
    right = F.expr("int(prediction[label] = array_max(prediction))")
    print("Accuracy on held-out files:", scored.agg(F.avg(right)).first()[0])


if __name__ == "__main__":
    main(sys.argv[1])
