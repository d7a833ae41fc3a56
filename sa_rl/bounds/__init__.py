"""Error bounds, the forecast and the certificate, each in its own subpackage.

`registry` lists the a-priori bounds. The other modules hold the code that the subpackages share.
"""
