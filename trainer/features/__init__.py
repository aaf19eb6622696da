"""What a config may switch on around the loop, with one concern in each module.

`build` makes these objects and the loop calls them. They never import either.
"""
