"""Language runs of the release have today's weights, and go on with today's recipe."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.recipes.language.tiny import save_tokenizer, some_text
from tests.support import ROOT, assert_equal, main, run_commands, weights, words
from tests.test_release import COMMIT


@pytest.mark.slow
@pytest.mark.parametrize("data", ["", "--data.path a.txt --data.tokenizer tokenizer"])
def test_a_run_of_the_release_has_todays_weights_and_resumes_and_evaluates(data):
    command = ["git", "archive", COMMIT, "trainlib", "train.py", "recipes/language"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall("release", filter="data")
    save_tokenizer()
    Path("a.txt").write_text(some_text(15_000), "utf-8")
    options = words(
        "--recipe recipes/language --data.length 16 --train.batch_size 6 --train.max_steps 4",
        "--train.micro_batch_size 4 --train.threads 1 --checkpoint.every 2 --checkpoint.keep 2",
        data,
    )
    run_commands([sys.executable, "release/train.py", *options, "--output_dir", "then"])
    main(*options, "--output_dir now")
    assert_equal(weights("now"), weights("then"))
    main(*options, "--output_dir rest --resume then/checkpoints/step-00000002")
    assert_equal(weights("rest"), weights("then"))
    main(
        "--mode eval --output_dir then --recipe",
        ROOT / "recipes/language",
        data,
        "--data.length 16",
    )
    assert Path("then/eval-val.json").exists()
