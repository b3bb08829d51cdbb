"""What the hardware offers, and how a job is laid out to fit it.

`planning` is the way in. `work` counts what a model asks of a device, `memory` and `timing` turn that into bytes
and seconds, and `layout` ranks the `meshes` by them. `sheets` describes a kind of device, and `hardware` those at hand.
"""
