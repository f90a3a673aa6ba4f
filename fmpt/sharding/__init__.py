"""Work across ranks, in three layers: `comm`, then `layout`, then `collectives`."""
