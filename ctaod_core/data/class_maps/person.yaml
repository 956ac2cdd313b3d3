# Upright people alone. A detection on any other person is neither right nor wrong.
person: person
rider: ignore
cyclist: ignore
person sitting: ignore
partially visible: ignore
"*": drop
