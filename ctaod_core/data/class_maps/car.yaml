# Cars alone: the one class that BDD100K, Cityscapes, Sim10k and KITTI define alike.
# A detection on a van is neither right nor wrong, as in KITTI's own evaluation.
car: car
van: ignore
caravan: ignore
"*": drop
