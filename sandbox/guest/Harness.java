package repairgym;

import java.io.*;
import java.lang.reflect.*;

/** Runs classes' main methods and reports on them. It has no lambdas, which would slow the JVM's start. */
public class Harness {
    private static final String KEY = System.getenv("REPAIRGYM_KEY");
    private static OutputStream reports;
    private static long began;

    /** Either "program CLASS", or "cases" and then a name and a class for each. */
    public static void main(String[] arguments) throws Throwable {
        if (arguments[0].equals("program")) {
            Throwable failure = run("main", arguments[1]);
            if (failure != null) throw failure;
            return;
        }
        for (int at = 1; at < arguments.length; at += 2) run(arguments[at], arguments[at + 1]);
        Runtime.getRuntime().halt(0);
    }

    private static Throwable run(String name, String className) {
        start(name);
        Throwable failure = null;
        try {
            Method main = Class.forName(className).getDeclaredMethod("main", String[].class);
            main.setAccessible(true);
            main.invoke(null, (Object) new String[0]);
        } catch (InvocationTargetException error) {
            failure = error.getCause();
        } catch (Throwable error) {
            failure = error;
        }
        finish(name, failure == null ? "passed" : "failed", failure);
        return failure;
    }

    static void start(String name) {
        send("\"start\": " + quote(name));
        began = System.nanoTime();
    }

    static void finish(String name, String status, Throwable failure) {
        StringBuilder report = new StringBuilder("\"test\": " + quote(name));
        report.append(", \"seconds\": ").append((System.nanoTime() - began) / 1000).append("e-6");
        report.append(", \"status\": ").append(quote(failure instanceof OutOfMemoryError ? "out_of_memory" : status));
        if (failure != null) {
            String message = failure.toString();
            report.append(", \"message\": ").append(quote(message.substring(0, Math.min(message.length(), 2000))));
            report.append(", \"frames\": [").append(frames(failure)).append("]");
        }
        send(report.toString());
    }

    /** The innermost 32 outside the JDK and the test framework, outermost first. */
    private static String frames(Throwable failure) {
        while (failure instanceof ExceptionInInitializerError && failure.getCause() != null) failure = failure.getCause();
        String json = "";
        int count = 0;
        for (StackTraceElement frame : failure.getStackTrace()) {
            String owner = frame.getClassName();
            if (frame.getFileName() == null || owner.matches("(java|jdk|sun|junit|org.junit|repairgym)\\..*")) continue;
            String path = owner.substring(0, owner.lastIndexOf('.') + 1).replace('.', '/') + frame.getFileName();
            String entry = "[" + quote(path) + ", " + frame.getLineNumber() + ", " + quote(frame.getMethodName()) + "]";
            json = count == 0 ? entry : entry + ", " + json;
            if (++count == 32) break;
        }
        return json;
    }

    static void send(String fields) {
        try {
            if (reports == null) reports = new FileOutputStream("/proc/self/fd/3");
            reports.write(("\n" + KEY + "{" + fields + "}\n").getBytes("US-ASCII"));
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private static String quote(String text) {
        StringBuilder json = new StringBuilder("\"");
        for (char unit : text.toCharArray()) {
            if (unit >= ' ' && unit <= '~' && unit != '"' && unit != '\\') json.append(unit);
            else json.append("\\u").append(Integer.toHexString(0x10000 | unit).substring(1));
        }
        return json.append('"').toString();
    }
}
