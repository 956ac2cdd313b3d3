# Driving and pedestrian datasets for a detector with COCO's classes, where every human is a person.
rider: person
sitting person: person
person sitting: person
other person: person
partially visible: person
van: car
tram: train
# KITTI's cyclist is one box around the rider and the bicycle.
cyclist: ignore
misc: ignore
traffic sign: drop
