"""From a store to batches on the device, in five steps.

1. A plan says which images and crops a batch holds (`plans`).
2. The prefetcher keeps a few plans in progress (`prefetch`).
3. A renderer makes each plan's pixels, on the CPU (`renderer`) or on the GPU (`gpu_renderer`, `dali_renderer`).
4. They reach the device on a stream of their own (`transfer`).
5. There they are augmented and normalised (`augment`).
"""
