"""Non-maximum suppression. The number of boxes that it keeps depends on them, so it runs on the host."""

import numpy as np

from exjax_kernels.registry import kernel


@kernel("torchvision.nms.default", host=True)
def nms(dets: np.ndarray, scores: np.ndarray, iou_threshold: float) -> np.ndarray:
    """The boxes that overlap no better box that was kept, best first. A NaN score is the best, as in a sort."""
    boxes = dets.astype(np.promote_types(dets.dtype, np.float32) if dets.itemsize > 2 else np.float32)
    order = np.lexsort((-scores.astype(np.float64), scores == scores))
    left, top, right, bottom = boxes[order].T.copy()
    areas, alive = (right - left) * (bottom - top), np.ones(len(order), bool)
    with np.errstate(all="ignore"):
        for best in range(len(order)):
            if alive[best]:
                rest = slice(best + 1, None)
                width = np.minimum(right[best], right[rest]) - np.maximum(left[best], left[rest])
                height = np.minimum(bottom[best], bottom[rest]) - np.maximum(top[best], top[rest])
                shared = np.maximum(width, 0) * np.maximum(height, 0)
                alive[rest] &= ~(shared / (areas[best] + areas[rest] - shared) > np.float64(iou_threshold))
    return order[alive].astype(np.int64)
