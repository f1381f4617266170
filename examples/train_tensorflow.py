"""Trains a small classifier on synthetic data, on a GPU if one is visible.

gpuq submit --mem 2G python examples/train_tensorflow.py --epochs 20
"""

import argparse

import tensorflow as tf

FEATURES, CLASSES, SAMPLES = 64, 10, 8192


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier on synthetic data.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--width", type=int, default=512, help="units in each hidden layer")
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()

    print(f"training on {'gpu' if tf.config.list_physical_devices('GPU') else 'cpu'}")
    tf.keras.utils.set_random_seed(0)
    inputs = tf.random.normal((SAMPLES, FEATURES))
    labels = tf.argmax(inputs @ tf.random.normal((FEATURES, CLASSES)), axis=1)

    hidden = [tf.keras.layers.Dense(options.width, activation="relu") for _ in range(2)]
    model = tf.keras.Sequential([*hidden, tf.keras.layers.Dense(CLASSES)])
    model.compile(
        optimizer=tf.keras.optimizers.Adam(options.lr),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    report = tf.keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: print(f"epoch {epoch + 1}: loss {logs['loss']:.4f}", flush=True)
    )
    model.fit(inputs, labels, options.batch_size, options.epochs, verbose=0, callbacks=[report])


if __name__ == "__main__":
    main()
