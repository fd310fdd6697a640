package main

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/spelling"
	"github.com/shaper/shaper/shaper"
)

// findRoute returns the file's route of that name, or else of that ID.
func findRoute(file *config.File, name string) (shaper.Route, error) {
	for _, route := range file.Worker.Routes {
		if route.Name == name {
			return route, nil
		}
	}
	for _, route := range file.Worker.Routes {
		if route.ID != "" && route.ID == name {
			return route, nil
		}
	}
	return shaper.Route{}, noSuch("route", name, routeNames(file))
}

func routeNames(file *config.File) []string {
	var names []string
	for _, route := range file.Worker.Routes {
		names = append(names, route.Name)
	}
	return names
}

// noSuch returns the error for a name that is not among names, with the nearest of them if one is near.
func noSuch(thing, name string, names []string) error {
	const mostListed = 15
	best, least := "", 3
	for _, choice := range names {
		typed, meant := strings.ToLower(name), strings.ToLower(choice)
		distance := spelling.Distance(typed, meant)
		if strings.HasPrefix(meant, typed) {
			distance = min(distance, 2)
		}
		if distance < least {
			best, least = choice, distance
		}
	}
	if best != "" {
		return wrongCall("there is no %s %q; did you mean %q?", thing, name, best)
	}
	if len(names) == 0 || len(names) > mostListed {
		return wrongCall("there is no %s %q", thing, name)
	}
	return wrongCall("there is no %s %q; choose from %s", thing, name, strings.Join(names, ", "))
}

// completeRoute completes a command's first argument with the file's routes.
func completeRoute(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return completeRouteFlag(cmd, args, prefix)
}

// completeRouteFlag completes a flag's value with the file's routes.
func completeRouteFlag(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	file, err := loadFile(cmd, config.NeedNothing)
	if err != nil {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	return routeNames(file), cobra.ShellCompDirectiveNoFileComp
}
