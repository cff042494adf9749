"""Real TensorFlow programs. This runs in a process of its own, which is a stock client, and the tests call into it."""

import contextlib
import os

import numpy as np

WORKER = "/job:worker/replica:0/task:0/device:CPU:0"
CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"
STEPS, BATCH, CLASSES = 3, 8, 4


def start(address, onednn):
    global tf, keras, layers
    # By default, whether the client rewrites functions for oneDNN depends on the processor.
    os.environ.update(TF_ENABLE_ONEDNN_OPTS=str(int(onednn)), TF_CPP_MIN_LOG_LEVEL="3", KERAS_BACKEND="tensorflow")
    import keras
    import tensorflow as tf
    from keras import layers

    tf.get_logger().setLevel("ERROR")
    cluster = tf.train.ClusterSpec({"worker": [address]})
    tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)


def tape_mlp(random, dropout):
    shapes = [(6, 16), (16,), (16, CLASSES), (CLASSES,)]
    weights = w1, b1, w2, b2 = [tf.Variable(random.normal(0, 0.3, shape).astype("float32")) for shape in shapes]

    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.nn.relu(x @ w1 + b1) @ w2 + b2 - tf.one_hot(labels, CLASSES)))
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.1 * gradient)
        return loss

    return step, weights, random.random((BATCH, 6), "float32")


def keras_dense(random, dropout):
    x = keras.Input((6,))
    y = layers.Dense(CLASSES, "softmax")(layers.Dense(16, "relu")(x))
    return *_with_adam(keras.Model(x, y), from_logits=False), random.random((BATCH, 6), "float32")


def conv_net(random, dropout):
    x = keras.Input((10, 10, 2))
    y = layers.MaxPooling2D()(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", activation="relu")(x)))
    y = layers.Flatten()(layers.AveragePooling2D(2)(layers.Conv2D(4, 2, activation="relu")(y)))
    y = layers.Dense(CLASSES)(layers.Dropout(dropout)(y))
    return *_with_adam(keras.Model(x, y)), random.random((BATCH, 10, 10, 2), "float32")


def transformer(random, dropout):
    x = keras.Input((5,), dtype="int32")
    y = layers.Embedding(11, 8)(x)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(2, 4, dropout=dropout)(y, y, use_causal_mask=True))
    y = layers.LayerNormalization()(y + layers.Dense(8)(layers.Dense(16, "gelu")(y)))
    y = layers.Dense(CLASSES)(y[:, -1])
    return *_with_adam(keras.Model(x, y)), random.integers(0, 11, (BATCH, 5), "int32")


def other_layers(random, dropout):
    x = keras.Input((6, 6, 2))
    y = layers.SeparableConv2D(3, 2, activation="selu", depthwise_initializer="he_normal")(x)
    y = layers.Conv2D(4, 2, dilation_rate=2, activation="softsign")(layers.GaussianNoise(0.1)(y))
    y = layers.Dense(CLASSES, kernel_initializer="orthogonal")(layers.GlobalMaxPooling2D()(y))
    return *_with_adam(keras.Model(x, y)), random.random((BATCH, 6, 6, 2), "float32")


def _with_adam(model, from_logits=True):
    optimizer, weights = keras.optimizers.Adam(0.01), model.trainable_variables
    optimizer.build(weights)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits)

    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = loss_of(labels, model(x, training=True))
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return step, [variable.value for variable in (*model.variables, *optimizer.variables)]


def _in_form(form, device, function):
    """Gives the function to call, and the scope to call it in."""

    def scoped(*arguments):
        with tf.device(device):
            return function(*arguments)

    if form == "component":
        return tf.function(scoped, autograph=False), contextlib.nullcontext()
    return tf.function(function, autograph=False) if form == "function" else function, tf.device(device)


def train(workload, form, device, dropout):
    """Gives the losses, and the devices of the losses and variables. Keras draws equal weights on any device."""
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    with tf.device(device):
        step, variables, x = workload(random, dropout)
        batch = tf.constant(x), tf.constant(random.integers(0, CLASSES, BATCH))
    step, scope = _in_form(form, device, step)
    with scope:
        losses = [step(*batch) for _ in range(STEPS)]
    return [float(loss) for loss in losses], {it.device for it in (*losses, *variables)}


def _fusible(x, images, weights, taps, bias):
    """Patterns that TensorFlow's optimiser fuses. Each has its own product, since a shared one is not fused."""
    scales = iter(np.linspace(0.5, 1.5, 40, dtype="float32"))

    def dense():
        return tf.nn.bias_add((x * next(scales)) @ weights, bias)

    def convolved(images=images, padding="SAME"):
        return tf.nn.conv2d(images * next(scales), taps, 1, padding)

    def padded():
        return tf.nn.conv2d(tf.pad(images * next(scales), [[0, 0], [1, 2], [2, 1], [0, 0]]), taps, 1, "VALID")

    activations = tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.leaky_relu, tf.tanh, tf.sigmoid, tf.nn.gelu
    activations += (
        lambda y: tf.nn.gelu(y, True),
        lambda y: y * tf.sigmoid(y),
        lambda y: y * tf.tanh(tf.nn.softplus(y)),
    )
    mean = tf.reduce_mean(x, [1], keepdims=True)
    variance = tf.reduce_mean(tf.math.squared_difference(x, mean), [1], keepdims=True)
    return [
        *(activation(dense()) for activation in activations),
        *(activation(tf.nn.bias_add(convolved(), bias)) for activation in activations),
        dense() + x,
        tf.nn.relu(tf.nn.bias_add(convolved(), bias) + images),
        padded(),
        tf.nn.relu(tf.nn.bias_add(padded(), bias)),
        tf.matmul(images, images, transpose_b=True) * 0.5 + tf.abs(images[:, :1, :, :]),
        # With any other epsilon, TensorFlow's fusion changes the result, in the client too.
        tf.nn.batch_normalization(x, mean, variance, [0.0, 1, 2, 3], [2.0, 1, 4, 3], 0.001),
        tf.nn.softmax(tf.einsum("bhwc,cd->bhwd", images, weights)),
        tf.nn.relu(tf.nn.bias_add(tf.nn.depthwise_conv2d(images, taps[..., :1], [1] * 4, "SAME"), bias)),
        tf.exp(tf.sin(tf.abs(x))),
    ]


def infer(form, device):
    """Gives the results of `_fusible`, and the types of the ops that the optimiser made of it."""
    from tensorflow.python.eager import context

    random, shapes = np.random.default_rng(0), [(3, 4), (2, 4, 4, 4), (4, 4), (2, 2, 4, 4), (4,)]
    with tf.device(device):
        inputs = [tf.constant(random.normal(size=shape), tf.float32) for shape in shapes]
    function, scope = _in_form(form, device, _fusible)
    context.enable_run_metadata()
    with scope:
        results = function(*inputs)
    graphs = [part for whole in context.export_run_metadata().function_graphs for part in whole.partition_graphs]
    context.disable_run_metadata()
    return [y.numpy() for y in results], {node.op for graph in graphs for node in graph.node if node.device == WORKER}


def error_of(program):
    """Gives the error's name and message, and then the result of other work on the worker."""
    try:
        with tf.device(WORKER):
            program()
    except tf.errors.OpError as error:
        from tensorflow.python.eager import context

        context.async_clear_error()  # Otherwise the next op could fail with the ops that are still running.
        with tf.device(WORKER):
            return type(error).__name__, error.message, float(tf.constant(2.0) * 3)


def fit(device=WORKER):
    """Gives each epoch's loss, and where the model is."""
    keras.utils.set_random_seed(0)
    with tf.device(device):
        model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
        model.compile("sgd", "mse")
    history = model.fit(np.eye(4, 2), np.ones(4), batch_size=2, epochs=2, shuffle=False, verbose=0).history
    return history["loss"], model.weights[0].value.device


def iterate():
    return [int(number) for number in tf.data.Dataset.range(3)]


def sum_the_clients_dataset():
    with tf.device(WORKER):
        total = tf.Variable(0, dtype=tf.int64)
    for batch in tf.data.Dataset.range(6).batch(2):
        with tf.device(WORKER):
            total.assign_add(tf.reduce_sum(batch))
    return int(total), total.device
