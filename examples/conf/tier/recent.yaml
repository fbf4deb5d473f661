_target_: recent.MostRecent
most: 16
