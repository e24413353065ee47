"""DFA and backprop in float64, from the equations alone. It shares no code with the package."""

import math

import numpy as np

ACTIVATIONS = {
    "relu": (lambda a: np.maximum(a, 0), lambda a: a > 0),
    "tanh": (np.tanh, lambda a: 1 / np.cosh(a) ** 2),
    "sigmoid": (lambda a: 1 / (1 + np.exp(-a)), lambda a: np.exp(-a) / (1 + np.exp(-a)) ** 2),
}


def random_model(sizes, seed=1):
    random, model = np.random.default_rng(seed), {}
    for i, (inputs, width) in enumerate(zip(sizes, sizes[1:], strict=False)):
        model[f"layers.{i}.weight"] = random.normal(size=(width, inputs)) / math.sqrt(inputs)
        model[f"layers.{i}.bias"] = random.normal(size=width) / 10
        if i < len(sizes) - 2:
            model[f"layers.{i}.feedback"] = random.normal(size=(width, sizes[-1])) / math.sqrt(width)
    return {name: values.astype(np.float32).astype(float) for name, values in model.items()}


def forward(model, activations, x):
    inputs, sums = [x], []
    for i, name in enumerate([*activations, None]):
        sums.append(inputs[-1] @ model[f"layers.{i}.weight"].T + model[f"layers.{i}.bias"])
        inputs.append(ACTIVATIONS[name][0](sums[-1]) if name else None)
    return inputs, sums


def softmax(z):
    weights = np.exp(z - z.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def loss(model, activations, x, labels):
    return -np.log(softmax(forward(model, activations, x)[1][-1])[np.arange(len(x)), labels]).mean()


def gradients(model, activations, x, labels, rule):
    inputs, sums = forward(model, activations, x)
    error = delta = (softmax(sums[-1]) - np.eye(sums[-1].shape[1])[labels]) / len(x)
    result = {}
    for i in reversed(range(len(sums))):
        if i < len(activations):
            signal = (
                error @ model[f"layers.{i}.feedback"].T if rule == "dfa" else delta @ model[f"layers.{i + 1}.weight"]
            )
            delta = signal * ACTIVATIONS[activations[i]][1](sums[i])
        result[f"layers.{i}.weight"], result[f"layers.{i}.bias"] = delta.T @ inputs[i], delta.sum(axis=0)
    return result


def sgd(w, g, state, rate, t):
    return w - rate * g


def adam(w, g, state, rate, t):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g**2
    return w - rate * state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 1e-8)


def train(model, activations, epochs, rule, optimizer, rate, delay=0):
    """`epochs` is a list of lists of (inputs, labels). Delayed updates are caught up at each epoch's end."""
    model, states, steps, last = dict(model), {name: {} for name in model}, 0, len(activations)
    for batches in epochs:
        computed = []
        for tick in range(len(batches) + delay):
            if tick < len(batches):
                computed.append(gradients(model, activations, *batches[tick], rule))
            for name in computed[0]:
                step = tick - (math.ceil(delay * (last - int(name.split(".")[1])) / last) if last else 0)
                if 0 <= step < len(batches):
                    model[name] = optimizer(model[name], computed[step][name], states[name], rate, steps + step + 1)
        steps += len(batches)
    return {name: values for name, values in model.items() if rule == "dfa" or "feedback" not in name}
