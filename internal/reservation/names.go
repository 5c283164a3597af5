package reservation

// The device groups that the device plugin offers, and that schedulers ask for.
const (
	Vendor     = "nvidia"
	WholeType  = "gpu"
	SharedType = "vram"
)

// The device plugin's statistics that schedulers read.
const (
	StatMemory      = "Memory state"
	StatUtilization = "GPU utilization"
	StatTemperature = "Temperature"
	StatPower       = "Power usage"
)
