"""The five bug reports that this library began with.

Each report's module has `train(by_hand)`, and runs as
`python -m models_zoo.founding.NAME [--by-hand]`. Two of them are also written as ordinary scripts,
`srgan_script.py` and `feature_volume_script.py`, for `fx-inplace-fix run --fix` to mend.
"""
