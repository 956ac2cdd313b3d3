# KITTI as the adaptation paper scores it: eight classes, and DontCare regions count as background.
pedestrian: person
dontcare: drop
