"""Videos for when there is no data: a cook whose next step mostly follows from the last."""

import numpy as np

from trainlib.readers.segments import Segment

ACTIONS = ("wash", "peel", "cut", "pour", "stir", "fry", "season", "serve")
FEATURES = 16


def simulate(videos: int, length: int = 20) -> tuple[dict[str, np.ndarray], list[Segment]]:
    """Each action has a look of its own, under noise. The usual one follows 7 times in 10."""
    looks = np.random.standard_normal((len(ACTIONS), FEATURES))
    features, segments = {}, []
    for number in range(videos):
        video, action = f"video{number}", np.random.randint(len(ACTIONS))
        actions: list[int] = []  # That of each frame.
        for _ in range(length):
            end = len(actions) + np.random.randint(6, 16)
            segments.append(Segment(video, len(actions), end, {"action": ACTIONS[action]}))
            actions += [action] * (end - len(actions))
            action = (action + np.random.choice([1, 2, 3], p=[0.7, 0.2, 0.1])) % len(ACTIONS)
        features[video] = looks[actions] + 0.5 * np.random.standard_normal((len(actions), FEATURES))
    return features, segments
