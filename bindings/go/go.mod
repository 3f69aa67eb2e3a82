module bellpull

go 1.21
