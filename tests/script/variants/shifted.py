"""A dataset with attributes for a hook to set, and a `noise` for a test to replace."""

from tests.plain_base import build_data as build_plain_data


class Shifted:
    shift = 0.0

    def __init__(self, rows):
        self.rows = rows
        self.scale = {"x": 1.0}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x * self.scale["x"] + self.shift + self.noise(), y

    def noise(self):
        return 0


ROWS = build_plain_data()
TRAIN = Shifted(ROWS["train"])


def build_data():
    return {"train": TRAIN, "val": ROWS["val"]}
