from trainlib.cli.trial import PRELOADED

PRELOADED.extend(["trainlib.cli.check", "trainlib.cli.lr", "trainlib.cli.replay"])
