"""The five bug reports that this library began with.

Each module has `train(by_hand)`, and runs as `python -m models_zoo.founding.NAME [--by-hand]`.
"""
