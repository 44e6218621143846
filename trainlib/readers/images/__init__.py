"""Labelled images in folders, tables and packed files. See docs/images.md."""

from trainlib.readers.images.batch import ClassNames as ClassNames
from trainlib.readers.images.crops import crop_and_resize as crop_and_resize
from trainlib.readers.images.dataset import Images as Images
from trainlib.readers.images.splits import read_images as read_images
