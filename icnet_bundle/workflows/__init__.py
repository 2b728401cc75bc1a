"""What the bundle's configs wire together: training, evaluation and inference on MONAI's Ignite engines.

The configs name each class by its module, so that a run loads only what it uses.
"""
