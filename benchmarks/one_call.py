"""The time of `check` on one Paddle call, in a process that has run it before. Prints the median in seconds."""

import time
from statistics import median

import numpy as np
import paddle

import onnxdiff

REPEATS = 50


def seconds(seed: int) -> float:
    x = np.random.default_rng(seed).standard_normal((4, 8), "float32")
    start = time.perf_counter()
    report = onnxdiff.check(paddle.nn.Softmax(), x)
    assert report.verdict == "match"
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds(0)
    print(median(map(seconds, range(1, REPEATS + 1))))
